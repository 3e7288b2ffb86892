#include "ir/clone.h"

#include <algorithm>

namespace anf {
namespace {

class Cloner {
 public:
  Cloner(const Manager& manager, Module& into, NodeMap& copies)
      : manager_(manager), into_(into), copies_(copies) {}

  Graph* add_graph(Graph* graph) {
    Graph* copy = graphs_[graph] = into_.add_graph(graph->name);
    for (const Node* parameter : graph->parameters) {
      Node* twin = copies_[parameter] = copy->add_parameter(parameter->name, parameter->type);
      twin->origin = parameter->origin;
      twin->pinned = parameter->pinned;
    }
    add_calls(graph, copy);
    return copy;
  }

  void add_calls(const Graph* graph, Graph* target) {
    for (const Node* call : manager_.calls(graph)) {
      calls_.push_back(copies_[call] = copy_call(call, target, call->inputs));
    }
  }

  // Inputs are mapped last, since closures and their owners refer to each other.
  void connect() {
    for (Node* call : calls_) {
      for (Node*& input : call->inputs) input = map(input);
    }
    for (auto [graph, copy] : graphs_) copy->output = map(graph->output);
  }

  Node* map(Node* node) {
    if (node->is_constant()) {
      const auto found = graphs_.find(node->as_graph());
      return into_.constant(found == graphs_.end() ? node->value : found->second);
    }
    const auto found = copies_.find(node);
    return found == copies_.end() ? node : found->second;
  }

 private:
  const Manager& manager_;
  Module& into_;
  NodeMap& copies_;
  Nodes calls_;
  std::unordered_map<const Graph*, Graph*> graphs_;
};

}  // namespace

Node* copy_call(const Node* original, Graph* into, Nodes inputs) {
  Node* copy = into->add_call(std::move(inputs), original->origin);
  copy->type = original->type;
  copy->declared = original->declared;
  copy->name = original->name;
  copy->pinned = original->pinned;
  return copy;
}

Graph* clone(Graph* root, Module& into, NodeMap& copies) {
  const Manager manager(root);
  Cloner cloner(manager, into, copies);
  Graph* copy = nullptr;
  for (Graph* graph : manager.graphs()) {
    Graph* added = cloner.add_graph(graph);
    if (graph == root) copy = added;
  }
  cloner.connect();
  return copy;
}

Graph* clone(Graph* root, Module& into) {
  NodeMap copies;
  return clone(root, into, copies);
}

Graph* copy_own_calls(Graph* graph, std::string name) {
  Graph* copy = graph->module->add_graph(std::move(name));
  NodeMap copies;
  for (const Node* parameter : graph->parameters) {
    copies[parameter] = copy->add_parameter(parameter->name, parameter->type);
  }
  const auto copy_of = [&](Node* node) { return node->is_constant() ? node : copies.at(node); };
  const Manager manager(graph);
  for (const Node* call : manager.calls(graph)) {
    Nodes inputs = call->inputs;
    std::ranges::transform(inputs, inputs.begin(), copy_of);
    copies[call] = copy_call(call, copy, std::move(inputs));
  }
  copy->output = copy_of(graph->output);
  return copy;
}

Node* inline_call(const Node* call, const Manager& callee) {
  Graph* root = callee.graphs()[0];
  if (call->operands().size() != root->parameters.size()) {
    throw TypeError(root->name + " takes " + std::to_string(root->parameters.size()) +
                        " arguments, but was given " + std::to_string(call->operands().size()),
                    call->origin);
  }
  NodeMap copies;
  for (size_t i = 0; i < root->parameters.size(); ++i) {
    copies[root->parameters[i]] = call->operand(i);
  }
  Cloner cloner(callee, *call->graph->module, copies);
  cloner.add_calls(root, call->graph);
  for (const Node* original : callee.calls(root)) {
    Origin& origin = copies[original]->origin;
    // Shared code, such as a rule's graph, has no line of its own and takes the caller's.
    if (!origin.file) origin = call->origin;
    origin.order = call->origin.order;
    if (call->origin.recompute) origin.recompute = call->origin.recompute;
    if (call->origin.role == Role::Backward) origin.role = Role::Backward;
  }
  for (Graph* graph : callee.scope()) {
    if (graph != root) cloner.add_graph(graph);
  }
  cloner.connect();
  return cloner.map(root->output);
}

}  // namespace anf
