// A forward graph's branches, loops and recursions, under autograd.
//
// Each that a gradient passes through returns a list of residuals. That has no history, so under
// create_graph backward makes it again from the call's arguments, and from the list of the
// call's draws. So it does if an argument has changed, since a list may hold the user's memory.
#pragma once

#include "transforms/k/k_transform.h"

namespace anf {

class Controls {
 public:
  // Edits the graph. `overwritten` are the inputs that forward writes to, except those that it
  // updates in their own memory (runtime/loan.h).
  Controls(Graph* graph, NodeSpan sources, const NodeSet& overwritten);

  const KTransform& k() const { return k_; }

  // Whether it is a list that a replay makes again.
  static bool is_rebuilt(const Node* node);
  // What to save so that a replay can rebuild those among `values`.
  Nodes replay_inputs(NodeSpan values) const;

  // A copy of a control call in another graph. The calls that still read forward's nodes are added
  // to `unclosed`.
  Node* replay(const Node* call, Graph* into, Nodes& unclosed) const;

 private:
  // The call's inputs, with a zero for each that a replay doesn't read.
  Nodes replayed_inputs(const Node* call, Module& module) const;

  KTransform k_;
  NodeMap draws_;  // For each control call that draws, the list of its draws.
  // For each control call that gives a list, the positions of the inputs that its replay doesn't
  // read.
  std::unordered_map<const Node*, std::vector<size_t>> unread_;
};

}  // namespace anf
