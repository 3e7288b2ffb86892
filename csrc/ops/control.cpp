#include "ops/control.h"

#include <algorithm>

#include "ops/builder.h"
#include "ops/infer.h"
#include "ops/marks.h"
#include "ops/primitives.h"

namespace anf {

size_t first_argument(const Node* call) {
  if (!call->calls(Op::SwitchLayer)) return call->calls(Op::Branch) ? 4 : 2;
  size_t position = 3;
  while (position < call->inputs.size() && call->inputs[position]->as_graph()) ++position;
  return position;
}

std::vector<Graph*> bodies_of(const Node* call) {
  std::vector<Graph*> bodies;
  const size_t end = is_control(call) ? first_argument(call) : 0;
  for (size_t i = first_body(call); i < end; ++i) {
    bodies.push_back(call->inputs[i]->as_graph());
    if (!bodies.back()) throw TypeError("a body must be a graph", call->origin);
  }
  return bodies;
}

NodeSpan passed_by(const Node* call) {
  return NodeSpan(call->inputs).subspan(first_argument(call));
}

Nodes results_of(Graph* body) {
  Node* output = body->output->current();
  if (!output->calls(Op::Tuple)) return Builder(body, output->origin).items(output);
  Nodes results;
  for (Node* result : output->operands()) results.push_back(result->current());
  return results;
}

void set_results(Graph* body, Nodes results) {
  body->output = Builder(body, {.order = INT64_MAX}).tuple(std::move(results));
}

void add_result_type(Node* call, const Type& type) {
  std::vector<Type> types = call->type.elements();
  types.push_back(type);
  call->type = Type::tuple(std::move(types));
}

Node* insert_parameter(Graph* body, size_t position, const Type& type) {
  Node* parameter = body->add_parameter("", type);
  Nodes& all = body->parameters;
  std::rotate(all.begin() + static_cast<ptrdiff_t>(position), all.end() - 1, all.end());
  return parameter;
}

const Node* find_inside(const Node* call, bool (*predicate)(const Node*)) {
  for (Graph* body : bodies_of(call)) {
    const Manager manager(body);
    for (const Graph* graph : manager.graphs()) {
      const auto found = std::ranges::find_if(manager.calls(graph), predicate);
      if (found != manager.calls(graph).end()) return *found;
    }
  }
  return nullptr;
}

bool is_opaque(const Node* owner) {
  if (owner->calls(Op::Stop) || owner->calls(Op::EnvGet)) return true;
  if (is_vmap_mark(owner)) return true;
  return owner->calls(Op::GetItem) &&
         (is_control(owner->operand(0)) || owner->operand(0)->calls(Op::ListGet));
}

}  // namespace anf
