#include "ops/updates.h"

#include "ops/aliasing.h"
#include "ops/control.h"

namespace anf {

bool replaces_part(const Node* call) {
  return call->calls("select_scatter") || call->calls("slice_scatter");
}

bool takes_part(const Node* call) {
  return call->calls("select.int") || call->calls("slice.Tensor");
}

bool is_part(const Node* tensor) {
  for (const Node* view = tensor; view; view = aliased(view)) {
    const Node* call = view_call(view);
    if (!call || (!takes_part(call) && !call->calls(Family::Split))) continue;
    const TensorType* part = view->type.tensor();
    const TensorType* whole = call->operand(0)->type.tensor();
    if (part && whole && !are_same(part->numel(), whole->numel())) return true;
  }
  return false;
}

Nodes updated_by(const Node* call) {
  if (!call->primitive()) return {};
  if (call->calls(Op::WriteAt) || call->calls(Op::AddAt) || replaces_part(call) ||
      call->primitive()->traits.in_place) {
    return {call->operand(0)};
  }
  if (!call->calls(Op::Loop) && !chooses_body(call)) return {};
  Nodes updated;
  for (Graph* body : bodies_of(call)) {
    NodeSet owners;
    const Manager manager(body);
    for (const Node* inner : manager.calls(body)) {
      for (Node* operand : updated_by(inner)) owners.insert(memory_owner(operand));
    }
    for (size_t i = 0; i < body->parameters.size(); ++i) {
      if (owners.contains(body->parameters[i])) updated.push_back(passed_by(call)[i]->current());
    }
  }
  return updated;
}

}  // namespace anf
