// Chooses what a segment saves for backward, and what it computes again.
//
// The choice is a minimum cut between forward and backward, in bytes. Saving just what the rules
// read is one such cut, and is what eager saves, so the result is never larger.
#pragma once

#include "pipeline/wiring.h"

namespace anf {

struct Saving {
  Node* node;
  // Its memory may change before backward with no error in eager, so a copy is saved.
  bool needs_copy;
};

// `backward` is optimised, and reads forward's nodes as free variables. What the lists among those
// are made from is saved too, since a tape may hold it and a replay will read it.
std::vector<Saving> choose_saved(const Forward& forward, const SegmentCalls& segment,
                                 Graph* backward);

}  // namespace anf
