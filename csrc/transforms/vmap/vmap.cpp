#include "transforms/vmap/vmap.h"

#include <algorithm>

#include "ops/aliasing.h"
#include "transforms/k/requests.h"
#include "transforms/vmap/batcher.h"

namespace anf {
namespace {

using namespace vmap;

// Whether a request must be expanded, or a body lifted, before samples can go through this call.
bool must_wait(const Node* call, const Batcher& batcher, const Manager& manager) {
  const auto varies = [&](Node* node) { return batcher.of(node).varies; };
  const bool is_reached = std::ranges::any_of(call->operands(), varies);
  for (const Graph* body : bodies_of(call)) {
    const Nodes& captured = manager.free_variables(body);
    if (!captured.empty() && (is_reached || std::ranges::any_of(captured, varies))) return true;
  }
  return is_reached && (is_request(call) || find_inside(call, is_request));
}

// Later views have been recorded for a contiguous batch. A view of an argument stays one, though.
Node* result_of(const Node* mark, const Batcher& batcher) {
  Node* batch = batcher.packed(batcher.of(mark->operand(0)));
  const TensorType* type = batch->type.tensor();
  if (!type || memory_owner(mark->operand(0))->calls(Op::SampleOf)) return batch;
  const bool is_own = !memory_owner(batch)->is_parameter() && !memory_owner(batch)->pinned;
  if (!is_own || !type->is_contiguous()) batch = batcher.expr(batch).call("clone", {0}).node();
  for (Node* held = batch; mark->pinned && held; held = aliased(held)) held->pinned = true;
  return batch;
}

// Nothing is replaced until the end, so giving up leaves the graph as it was.
bool expand_level(const Node* mark, const Manager& manager, ListForm lists) {
  Graph* graph = mark->graph;
  Level level{lists};
  Batcher batcher(graph, mark->operand(1), level);
  std::vector<std::pair<Node*, Node*>> replacements;
  for (Node* call : manager.calls(graph)) {
    batcher.builder.origin = call->origin;
    if (is_vmap_mark(call) && call->operand(2) == mark->operand(2)) {
      const Batched given = batcher.of(call->operand(0));
      if (call->calls(Op::BatchOf)) {
        batcher.set(call, shared(result_of(call, batcher)));
      } else if (given.varies) {
        throw Unsupported("a tensor that has escaped from vmap", call->origin);
      } else {
        batcher.set(call, batcher.unpacked(given.node, call->type));
      }
    } else if (must_wait(call, batcher, manager)) {
      return false;
    } else if (batcher.is_reached(call)) {
      batcher.set(call, batcher.transform(call));
    }
    // What is the same for all samples may also be read after the vmap.
    const Batched value = batcher.of(call);
    if (!value.varies && value.node != call) replacements.emplace_back(call, value.node);
  }
  if (batcher.of(graph->output).varies) {
    throw Unsupported("a tensor that has escaped from vmap", mark->origin);
  }
  for (auto [call, replacement] : replacements) call->replacement = replacement;
  return true;
}

bool expand_level(const Node* mark, const Manager& manager) {
  try {
    return expand_level(mark, manager, ListForm::OfBatches);
  } catch (const ListsDiffer&) {
    return expand_level(mark, manager, ListForm::ForEachSample);
  }
}

}  // namespace

bool expand_vmaps(Graph* root) {
  std::optional<Manager> manager(root);
  Nodes marks;
  for (const Graph* graph : manager->graphs()) {
    NodeSet levels;
    for (Node* call : manager->calls(graph)) {
      if (is_vmap_mark(call) && levels.insert(call->operand(2)).second) marks.push_back(call);
    }
  }
  // A vmap that encloses another comes first here, and waits until the next round.
  bool changed = false;
  for (const Node* mark : marks) {
    if (!manager->contains(mark->graph) || !expand_level(mark, *manager)) continue;
    changed = true;
    manager.emplace(root);
  }
  return changed;
}

}  // namespace anf
