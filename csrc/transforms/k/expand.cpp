#include "transforms/k/expand.h"

#include <algorithm>
#include <ranges>

#include "ops/control.h"
#include "opt/passes.h"
#include "transforms/k/grad_operation.h"

namespace anf {
namespace {

bool is_request(const Node* call) { return call->calls(Op::Grad); }

// What runs before a call: in its own graph, and in those that enclose it.
Nodes calls_before(const Node* call, const Manager& manager) {
  Nodes earlier;
  for (const Node* at = call; at;) {
    const Nodes& calls = manager.calls(at->graph);
    earlier.insert(earlier.begin(), calls.begin(), std::ranges::find(calls, at));
    if (manager.free_variables(at->graph).empty()) break;
    // The first mention that the manager found is outside any recursion.
    at = manager.uses(at->graph->module->constant(at->graph))[0].user;
  }
  return earlier;
}

// The calls, out of `calls`, that these nodes are computed from.
Nodes leading_to(NodeSpan ends, const Nodes& calls, const Manager& manager) {
  NodeSet needed(ends.begin(), ends.end());
  for (const Node* call : std::views::reverse(calls)) {
    if (!needed.contains(call)) continue;
    needed.insert(call->inputs.begin(), call->inputs.end());
    for (const Graph* body : bodies_of(call)) {
      if (!manager.contains(body)) continue;
      needed.insert(manager.free_variables(body).begin(), manager.free_variables(body).end());
    }
  }
  Nodes slice = calls;
  // Reads of results stay, since a rule may want one that `ends` does not.
  std::erase_if(slice, [&](const Node* call) {
    const bool is_read = call->calls(Op::GetItem) && needed.contains(call->operand(0));
    return !needed.contains(call) && !is_read;
  });
  return slice;
}

}  // namespace

bool expand_gradients(Graph* root) {
  const Manager manager(root);
  std::vector<std::pair<Node*, Node*>> expansions;
  const Node* stuck = nullptr;
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      if (!is_request(call)) continue;
      stuck = call;
      Nodes slice = leading_to(call->operands(), calls_before(call, manager), manager);
      const auto is_pending = [](const Node* earlier) {
        return is_request(earlier) || find_inside(earlier, is_request);
      };
      if (std::ranges::any_of(slice, is_pending)) continue;
      const GradOperation operation(std::move(slice));
      expansions.emplace_back(call,
                              operation.emit(Builder(call->graph, call->origin), call->operands()));
    }
  }
  if (stuck && expansions.empty()) {
    throw Unsupported("a gradient of a function that needs its own gradient", stuck->origin);
  }
  // Only now, so that every expansion saw the graph that the manager describes.
  for (auto [call, replacement] : expansions) call->replacement = replacement;
  return stuck != nullptr;
}

void differentiate(Graph* root, Stretches* stretches) {
  // The gradient that a body waits for may turn out to be dead, and so never be expanded.
  for (bool goes_on = true; goes_on;) {
    const bool waits = run_pass("lift_bodies", lift_bodies, root);
    optimize(root);
    if (stretches &&
        run_pass("split_loops", [&](Graph* g) { return stretches->split_loops(g); }, root))
      optimize(root);
    if (run_pass("name_sizes", name_sizes, root)) optimize(root);
    goes_on = run_pass("expand_gradients", expand_gradients, root) || waits;
  }
}

}  // namespace anf
