// loop(f, w), where f computes mm(x, t(w))  =>  loop(f, w, a copy of t(w) in rows)
// A product reads its right operand by rows, and would otherwise transpose it on every trip. In
// mv(w, x), which is run as x times t(w), a copy in columns spares the sums across lanes.
#include <algorithm>
#include <array>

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
  return rows && rows->rank() == 2 && rows->sizes[0].hint() > 2 && type && type->is_static() &&
         !right->type.maybe_zero() && type->device.is_cpu() && type->rank() == 2 &&
         type->is_dense() && !type->is_contiguous() && is_float_or_double(type->dtype) &&
         type->sizes[1].hint() >= 16 && type->numel() != 0 && type->numel().hint() <= kMaxElements;
}

bool is_worth_turning(const Node* matrix) {
  constexpr int64_t kMaxElements = 1 << 12;
  const TensorType* type = matrix->type.tensor();
  return type && type->is_static() && !matrix->type.maybe_zero() && type->device.is_cpu() &&
         type->rank() == 2 && type->is_contiguous() && is_float_or_double(type->dtype) &&
         type->sizes[0].hint() >= 16 && type->sizes[1].hint() > 1 &&
         type->numel().hint() <= kMaxElements;
}

class Hoister {
 public:
  Hoister(Node* loop, Graph* body) : loop_(loop), body_(body), carries_(results_of(body).size()) {}

  void visit(Node* call) {
    if (call->calls("mv") && is_worth_turning(call->operand(0))) {
      if (Node* copy = in_rows(call->operand(0), true)) {
        call->inputs[1] = Builder(body_, call->origin).call("t", {copy});
      }
    }
    if (!call->calls("mm") && !call->calls("addmm")) return;
    const size_t side = call->calls("mm") ? 1 : 2;
    Node* right = call->operand(side);
    if (!is_worth_copying(call->operand(side - 1), right)) return;
    const bool is_transpose = right->calls("t") || right->calls("transpose.int");
    if (is_transpose && !right->operand(0)->type.tensor()->is_contiguous()) return;
    Node* copy = in_rows(is_transpose ? right->operand(0) : right, is_transpose);
    if (copy) call->inputs[side + 1] = copy;
  }

 private:
  // A new parameter with a contiguous copy of this one, or of its transpose. Null unless `source`
  // is the same on every trip.
  Node* in_rows(const Node* source, bool transposes) {
    const Nodes& parameters = body_->parameters;
    const auto position =
        static_cast<size_t>(std::ranges::find(parameters, source) - parameters.begin());
    if (position < carries_ || position == parameters.size()) return nullptr;
    Node*& copy = copies_[transposes ? 1 : 0][source];
    if (copy) return copy;
    const Builder outside(loop_->graph, loop_->origin);
    const Expr given(outside, passed_by(loop_)[position]->current());
    TensorType type = *source->type.tensor();
    if (transposes) std::ranges::reverse(type.sizes);
    const Expr flat = (transposes ? given.call("t") : given).call("view", {Shape{type.numel()}});
    loop_->inputs.push_back(flat.call("view", {type.sizes}).node());
    return copy = body_->add_parameter(source->name,
                                       TensorType::dense(type.dtype, type.device, type.sizes));
  }

  Node* loop_;
  Graph* body_;
  size_t carries_;
  std::array<NodeMap, 2> copies_;
};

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
    if (calls.size() != 1 || !calls[0]->calls(Op::Loop)) continue;
    Hoister hoister(calls[0], body);
    for (Node* call : manager.calls(body)) hoister.visit(call);
  }
}

}  // namespace anf
