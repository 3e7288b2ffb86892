// branch(c, f, g), where f captures x  =>  branch(c, f, g, x), where f and g take x
#include <algorithm>

#include "ops/control.h"
#include "opt/passes.h"

namespace anf {
namespace {

// The graphs that can reach a `grad`. It follows tensor identity, which a parameter would hide.
std::unordered_set<const Graph*> awaiting_gradients(const Manager& manager) {
  std::unordered_set<const Graph*> awaiting;
  for (size_t before = SIZE_MAX; std::exchange(before, awaiting.size()) != awaiting.size();) {
    const auto awaits = [&](const Node* call) {
      return call->calls(Op::Grad) || std::ranges::any_of(bodies_of(call), [&](const Graph* body) {
               return awaiting.contains(body);
             });
    };
    for (const Graph* graph : manager.graphs()) {
      if (std::ranges::any_of(manager.calls(graph), awaits)) awaiting.insert(graph);
    }
  }
  return awaiting;
}

}  // namespace

bool lift_bodies(Graph* root) {
  const Manager manager(root);
  if (manager.graphs().size() == 1) return false;
  const auto awaiting = awaiting_gradients(manager);
  std::unordered_map<const Graph*, NodeMap> parameters;
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      const std::vector<Graph*> bodies = bodies_of(call);
      if (std::ranges::any_of(bodies, [&](Graph* body) { return awaiting.contains(body); }))
        continue;
      Nodes captured;
      for (const Graph* body : bodies) {
        const Nodes before = std::exchange(captured, {});
        std::ranges::set_union(before, manager.free_variables(body), std::back_inserter(captured),
                               {}, &Node::id, &Node::id);
      }
      for (Node* variable : captured) {
        call->inputs.push_back(variable);
        for (Graph* body : bodies) {
          Node*& parameter = parameters[body][variable];
          if (!parameter) parameter = body->add_parameter(variable->name, variable->type);
        }
      }
    }
  }
  for (Graph* graph : manager.graphs()) {
    const NodeMap& local = parameters[graph];
    const auto localize = [&](Node*& node) {
      if (const auto found = local.find(node); found != local.end()) node = found->second;
    };
    localize(graph->output);
    for (Node* call : manager.calls(graph)) std::ranges::for_each(call->inputs, localize);
  }
  return awaiting.size() > (awaiting.contains(root) ? 1 : 0);
}

}  // namespace anf
