#include <algorithm>

#include "ir/manager.h"
#include "ops/aliasing.h"
#include "ops/control.h"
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

// The nodes that a value may turn out to be, or that a list or a closure may hold, one step back.
Nodes possible_sources(const Node* node, const Manager& manager) {
  if (Node* parent = aliased(node)) return {parent};
  Nodes sources;
  if (node->is_parameter()) {
    const Nodes& parameters = node->graph->parameters;
    const size_t i = std::ranges::find(parameters, node) - parameters.begin();
    for (const Use& use : manager.uses(node->graph->module->constant(node->graph))) {
      if (!use.user || !is_control(use.user)) continue;
      sources.push_back(passed_by(use.user)[i]);
      const bool is_carry = use.user->calls(Op::Loop) && i < use.user->type.elements().size();
      if (is_carry) sources.push_back(results_of(node->graph)[i]);
    }
  } else if (node->calls(Op::GetItem) && is_control(node->operand(0))) {
    const Node* call = node->operand(0);
    const int64_t i = node->operand(1)->type.integer().value();
    for (Graph* body : bodies_of(call))
      sources.push_back(call->calls(Op::Loop) ? body->parameters[i] : results_of(body)[i]);
  } else if (node->calls(Op::GetItem) && node->operand(0)->calls(Op::ListGet)) {
    sources.push_back(node->operand(0)->operand(0));
  } else if (node->calls(Op::Stop) || node->calls(Op::EnvGet) || node->calls(Op::ListAdd) ||
             node->calls(Op::Closure)) {
    sources.assign(node->operands().begin(), node->operands().end());
  }
  return sources;
}

Node* results_in(const Graph* root) {
  return root->output->calls(Op::After) ? root->output->operand(0) : root->output;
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
  Node* output = results_in(root);
  pin_memory(output);
  for (Node* result : elements(output)) pin_memory(result);
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      if (is_made_leaf(call) && manager.graphs().size() > 1) {
        pin(call);  // It decides on which paths a result requires a gradient.
      } else if (is_derivative(call)) {
        for (Node* target : elements(call->operand(1))) pin(target);
      } else if (call->primitive() && call->primitive()->traits.reads_storage) {
        pin_memory(call->operand(0));
      }
    }
  }
}

bool pin_makers(Graph* root) {
  const Manager manager(root);
  Nodes todo;
  for (Node* result : elements(results_in(root))) {
    if (result->type.tensor() && is_opaque(memory_owner(result))) todo.push_back(result);
  }
  if (todo.size() < 2) return false;
  NodeSet seen(todo.begin(), todo.end());
  while (!todo.empty()) {
    Node* node = todo.back();
    todo.pop_back();
    const Nodes sources = possible_sources(node, manager);
    if (sources.empty() && node->is_call() && node->type.tensor()) pin(node);
    for (Node* source : sources) {
      if (seen.insert(source->current()).second) todo.push_back(source->current());
    }
  }
  return true;
}

}  // namespace anf
