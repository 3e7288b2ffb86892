#include "lower/locations.h"

#include "lower/devices.h"
#include "ops/aliasing.h"
#include "ops/infer.h"
#include "ops/shapes.h"

namespace anf::vm {

bool is_addressable(const Type& type) {
  const TensorType* tensor = type.tensor();
  if (!tensor || !has_kernels(tensor->device) || !tensor->strides || !tensor->has_sizes())
    return false;
  return tensor->numel() != 0;
}

Node* Locations::local(Node* node) const {
  while (node->graph == graph_ && node->calls(Op::After)) node = node->operand(0);
  return node;
}

Location Locations::stored(Node* node) const {
  Location location = of(local(node));
  while (local(location.base) != location.base) {
    const Location further = of(local(location.base));
    location = {further.base, location.offset + further.offset};
  }
  return location;
}

Locations::Locations(const Graph* graph, NodeSpan calls) : graph_(graph) {
  std::unordered_map<const Node*, std::vector<View>> pieces;
  for (Node* node : calls) {
    const Node* call = view_call(node);
    if (!call || !is_addressable(call->operand(0)->type)) continue;
    if (call == node) {
      pieces[call] =
          infer_views(*call->primitive(), types_of(call->operands())).value_or(std::vector<View>());
    }
    const int64_t piece = call == node ? 0 : node->operand(1)->type.integer().value_or(-1);
    if (!is_addressable(node->type) || piece < 0 || piece >= std::ssize(pieces[call])) continue;
    const View& view = pieces[call][piece];
    if (view.offset.is_unknown() || !view.type.same_layout(*node->type.tensor())) continue;
    const Location parent = of(call->operand(0));
    const Size offset = parent.offset + view.offset;
    if (!offset.is_unknown()) views_[node] = {parent.base, offset};
  }
}

}  // namespace anf::vm
