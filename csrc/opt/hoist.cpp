// loop(f, w), where f computes mm(x, t(w))  =>  loop(f, w, a copy of t(w) in rows)
// A product reads its right operand by rows, and would otherwise transpose it on every trip.
#include <algorithm>

#include "ops/control.h"
#include "ops/expr.h"
#include "opt/passes.h"

namespace anf {
namespace {

// Whether the copy is small, and the product has rows enough to gain by it.
bool is_worth_copying(const Node* left, const Node* right) {
  constexpr int64_t kMaxElements = 1 << 17;
  const TensorType* rows = left->type.tensor();
  const TensorType* type = right->type.tensor();
  return rows && rows->rank() == 2 && rows->sizes[0] > 2 && type && !right->type.maybe_zero() &&
         type->device.is_cpu() && type->rank() == 2 && type->is_dense() && !type->is_contiguous() &&
         is_float_or_double(type->dtype) && type->sizes[1] >= 16 && type->numel() > 0 &&
         type->numel() <= kMaxElements;
}

void hoist_from(Node* loop, Graph* body, NodeSpan calls) {
  const size_t carries = results_of(body).size();
  const Builder outside(loop->graph, loop->origin);
  NodeMap copies;
  for (Node* call : calls) {
    if (!call->calls("mm") && !call->calls("addmm")) continue;
    const size_t side = call->calls("mm") ? 1 : 2;
    Node* right = call->operand(side);
    if (!is_worth_copying(call->operand(side - 1), right)) continue;
    const bool is_transpose = right->calls("t") || right->calls("transpose.int");
    const Node* source = is_transpose ? right->operand(0) : right;
    const auto position =
        static_cast<size_t>(std::ranges::find(body->parameters, source) - body->parameters.begin());
    if (position < carries || position == body->parameters.size()) continue;
    if (is_transpose && !source->type.tensor()->is_contiguous()) continue;
    Node*& copy = copies[right];
    if (!copy) {
      const Expr given(outside, passed_by(loop)[position]->current());
      const TensorType& type = *right->type.tensor();
      const Expr flat =
          (is_transpose ? given.call("t") : given).call("view", {Shape{type.numel()}});
      loop->inputs.push_back(flat.call("view", {type.sizes}).node());
      copy =
          body->add_parameter(source->name, TensorType::dense(type.dtype, type.device, type.sizes));
    }
    call->inputs[side + 1] = copy;
  }
}

}  // namespace

void hoist_transposes(Graph* root) {
  const Manager manager(root);
  std::unordered_map<Graph*, Nodes> callers;
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      for (Graph* body : bodies_of(call)) callers[body].push_back(call);
    }
  }
  for (Graph* body : manager.graphs()) {
    const Nodes& calls = callers[body];
    if (calls.size() == 1 && calls[0]->calls(Op::Loop))
      hoist_from(calls[0], body, manager.calls(body));
  }
}

}  // namespace anf
