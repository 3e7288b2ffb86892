// A parameter that is only passed on to dead parameters is dead too, so a loop loses a carry that
// nothing reads, along with the work that updates it.
#include <algorithm>

#include "ir/manager.h"
#include "opt/passes.h"

namespace anf {

bool remove_dead_parameters(Graph* root) {
  const Manager manager(root);
  // A signature can change only if every use of the graph is a call of it.
  std::unordered_map<const Graph*, std::span<const Use>> call_sites;
  for (Graph* graph : manager.graphs()) {
    const auto uses = manager.uses(root->module->constant(graph));
    const auto is_call = [](const Use& use) { return use.user && use.position == 0; };
    if (graph != root && std::ranges::all_of(uses, is_call)) call_sites[graph] = uses;
  }

  NodeSet live;
  Nodes todo;
  const auto mark = [&](Node* node) {
    if (manager.contains(node->graph) && live.insert(node).second) todo.push_back(node);
  };
  for (const Graph* graph : manager.graphs()) mark(graph->output);
  while (!todo.empty()) {
    const Node* node = todo.back();
    todo.pop_back();
    if (node->is_call()) {
      const Graph* callee = node->callee()->as_graph();
      mark(node->callee());
      for (size_t i = 0; i < node->operands().size(); ++i) {
        if (!call_sites.contains(callee) || live.contains(callee->parameters[i]))
          mark(node->operand(i));
      }
    } else if (call_sites.contains(node->graph)) {
      const Nodes& parameters = node->graph->parameters;
      const size_t position = std::ranges::find(parameters, node) - parameters.begin();
      for (const Use& site : call_sites[node->graph]) {
        if (live.contains(site.user)) mark(site.user->operand(position));
      }
    }
  }

  bool changed = false;
  for (Graph* graph : manager.graphs()) {
    if (!call_sites.contains(graph)) continue;
    for (auto i = std::ssize(graph->parameters); i-- > 0;) {
      if (live.contains(graph->parameters[i])) continue;
      graph->parameters.erase(graph->parameters.begin() + i);
      for (const Use& site : call_sites[graph]) {
        site.user->inputs.erase(site.user->inputs.begin() + i + 1);
      }
      changed = true;
    }
  }
  return changed;
}

}  // namespace anf
