#include <algorithm>

#include "ir/manager.h"
#include "opt/passes.h"

namespace anf {
namespace {

// Constants of different modules are different nodes, so they are compared by value.
struct SameCall {
  size_t operator()(const Node* call) const {
    size_t hash = 0;
    for (const Node* input : call->inputs) {
      hash = mix(hash, input->is_constant() ? input->type.hash() : input->id);
    }
    return hash;
  }

  bool operator()(const Node* a, const Node* b) const {
    const auto same = [](const Node* x, const Node* y) {
      return x == y || (x->is_constant() && y->is_constant() && x->value == y->value);
    };
    return std::ranges::equal(a->inputs, b->inputs, same) &&
           (a->origin.recompute == b->origin.recompute || a->calls(Op::GetItem));
  }
};

// A graph may hide an effect, so only primitives merge. Two reads of one element are the same
// tensor, pinned or not.
bool can_merge(const Node* call) {
  if (call->calls(Op::GetItem)) return true;
  return call->primitive() && !call->primitive()->has_effect && !call->pinned && is_optimizing;
}

}  // namespace

bool merge_common(Graph* root) {
  const Manager manager(root);
  bool changed = false;
  for (const Graph* graph : manager.graphs()) {
    std::unordered_set<Node*, SameCall, SameCall> seen(manager.calls(graph).size());
    for (Node* call : manager.calls(graph)) {
      for (Node*& input : call->inputs) input = input->current();
      if (!can_merge(call)) continue;
      const auto [first, is_new] = seen.insert(call);
      if (is_new) continue;
      call->replacement = *first;
      (*first)->pinned |= call->pinned;
      changed = true;
    }
  }
  return changed;
}

}  // namespace anf
