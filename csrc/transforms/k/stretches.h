// Keeps the residuals of loops within a budget, by running each loop as a series of stretches.
//
//   y = loop(f, x)      =>      h = loop(f until it has saved an eighth of the budget, x)
//                               y = loop(stretch, h)
//
//   fn stretch(x) { recompute y = loop(f until it would have saved three eighths, x) }
//
// K then saves the first stretch as usual. For each of the others it saves only the carries, and
// runs that stretch again in backward (checkpoint.cpp). Stretches are measured in bytes, so no trip
// count is needed. Once the kept carries take more than a stretch may, stretches grow to match
// them. Memory then goes with the square root of the trip count, and time stays linear.
#pragma once

#include "ir/graph.h"

namespace anf {

class Stretches {
 public:
  // For the loops that the graph has now, which share the budget. Those that K makes need none.
  Stretches(Graph* root, int64_t budget);

  // Splits each loop that is ready for K: it is lifted, and asks for no gradient itself. Returns
  // whether there was any.
  bool split_loops(Graph* root);

 private:
  NodeSet waiting_;
  int64_t share_;  // Of the budget, for each loop.
};

}  // namespace anf
