// K of straight-line code whose forward is already in a graph.
//
// Here K's closures would be called at once, and its forward would repeat the graph's own, so
// neither is built: each rule is applied to the existing nodes. Tensor identity is kept.
#pragma once

#include <unordered_set>

#include "ops/builder.h"
#include "transforms/k/activity.h"

namespace anf {

class Tapes;

struct Seed {
  Node* value;
  Node* dout;
};

// The sensitivities of `wrt`, built where `builder` stands. `calls` are the primitive calls to
// differentiate, in the order that they run. `tapes` has recorded the control calls among them.
Nodes pull_back(const Builder& builder, NodeSpan calls, std::span<const Seed> seeds, NodeSpan wrt,
                const Tapes* tapes = nullptr);

}  // namespace anf
