#include "transforms/k/expand.h"

#include <algorithm>
#include <ranges>

#include "ops/control.h"
#include "opt/passes.h"
#include "transforms/jvp/jvp.h"
#include "transforms/k/grad_operation.h"
#include "transforms/k/requests.h"
#include "transforms/vmap/vmap.h"

namespace anf {
namespace {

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

const Node* find_call(Graph* root, bool (*predicate)(const Node*)) {
  const Manager manager(root);
  for (const Graph* graph : manager.graphs()) {
    const auto found = std::ranges::find_if(manager.calls(graph), predicate);
    if (found != manager.calls(graph).end()) return *found;
  }
  return nullptr;
}

}  // namespace

std::optional<Nodes> ready_slice(const Node* request, const Manager& manager) {
  Nodes slice = leading_to(request->operands(), calls_before(request, manager), manager);
  // Inside a vmap, a sample is a tensor like any other.
  const auto is_pending = [](const Node* earlier) {
    return (is_request(earlier) && !earlier->calls(Op::SampleOf)) ||
           find_inside(earlier, is_request);
  };
  if (std::ranges::any_of(slice, is_pending)) return std::nullopt;
  return slice;
}

bool expand_gradients(Graph* root) {
  const Manager manager(root);
  std::vector<std::pair<Node*, Node*>> expansions;
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      std::optional<Nodes> slice =
          call->calls(Op::Grad) ? ready_slice(call, manager) : std::nullopt;
      if (!slice) continue;
      const GradOperation operation(std::move(*slice));
      expansions.emplace_back(call,
                              operation.emit(Builder(call->graph, call->origin), call->operands()));
    }
  }
  // Only now, so that every expansion saw the graph that the manager describes.
  for (auto [call, replacement] : expansions) call->replacement = replacement;
  return !expansions.empty();
}

void differentiate(Graph* root, Stretches* stretches) {
  for (bool was_idle = false;;) {
    const bool waits = run_pass("lift_bodies", lift_bodies, root);
    optimize(root);
    if (stretches && !find_call(root, is_mark) &&
        run_pass("split_loops", [&](Graph* g) { return stretches->split_loops(g); }, root))
      optimize(root);
    const Node* request = find_call(root, is_request);
    // A symbol has one value in a run, where a sample's size may have many.
    const bool has_samples = request && find_call(root, is_vmap_mark);
    if (!has_samples && run_pass("name_sizes", name_sizes, root)) optimize(root);
    const bool expanded = request && (run_pass("expand_gradients", expand_gradients, root) ||
                                      run_pass("expand_jvps", expand_jvps, root) ||
                                      run_pass("expand_vmaps", expand_vmaps, root));
    // The gradient that a body waits for may turn out to be dead, and so never be expanded.
    const bool goes_on = expanded || (waits && !was_idle);
    was_idle = !expanded;
    if (goes_on) continue;
    if (!request) return;
    throw Unsupported(request->calls(Op::Grad)
                          ? "a gradient of a function that needs its own gradient"
                          : "a transform of a function that needs its own transform",
                      request->origin);
  }
}

}  // namespace anf
