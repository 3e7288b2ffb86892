#include "ir/manager.h"
#include "ops/aliasing.h"
#include "ops/expr.h"
#include "opt/passes.h"

namespace anf {
namespace {

void pin(Node* tensor) {
  tensor->pinned = true;
  if (tensor->calls(Op::GetItem)) tensor->operand(0)->pinned = true;
  if (tensor->calls(Op::BatchOf)) pin(tensor->operand(0));
}

void pin_memory(Node* tensor) {
  for (; tensor && tensor->type.tensor(); tensor = aliased(tensor)) pin(tensor);
}

NodeSpan elements(const Node* tuple) {
  return tuple->calls(Op::Tuple) ? tuple->operands() : NodeSpan();
}

bool is_derivative(const Node* call) { return call->calls(Op::Grad) || call->calls(Op::Jvp); }

// A gradient may be the very node that some other value is, so each gets a copy to stand for it.
// The front end reads only the gradients that eager defines.
void separate_gradients(const Manager& manager, Graph* graph) {
  for (Node* call : manager.calls(graph)) {
    if (!call->calls(Op::GetItem) || !is_derivative(call->operand(0))) continue;
    Node* primals = call->operand(0)->operand(call->operand(0)->calls(Op::Grad) ? 1 : 0);
    const Builder builder(graph, call->origin);
    const Expr gradient(builder, builder.call(Op::GetItem, {call->operand(0), call->operand(1)}));
    const Expr x(builder, builder.call(Op::GetItem, {primals, call->operand(1)}));
    if (x.is_tensor()) call->replacement = materialize(gradient, x).call("clone").node();
  }
}

}  // namespace

void pin_observed(Graph* root) {
  const Manager before(root);
  for (Graph* graph : before.graphs()) separate_gradients(before, graph);
  const Manager manager(root);
  Node* output = root->output->calls(Op::After) ? root->output->operand(0) : root->output;
  pin_memory(output);
  for (Node* result : elements(output)) pin_memory(result);
  for (const Graph* graph : manager.graphs()) {
    for (const Node* call : manager.calls(graph)) {
      if (is_derivative(call)) {
        for (Node* target : elements(call->operand(1))) pin(target);
      } else if (call->primitive() && call->primitive()->traits.reads_storage) {
        pin_memory(call->operand(0));
      }
    }
  }
}

}  // namespace anf
