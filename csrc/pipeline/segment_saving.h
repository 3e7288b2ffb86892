// What a segment's autograd node saves, by the minimum cut of transforms/saving.h.
#pragma once

#include "pipeline/autograd_layout.h"

namespace anf {

struct Saving {
  Node* node;
  // Its memory may change before backward with no error in eager, so a copy is saved.
  bool needs_copy;
  // The same, of what a branch or loop reads or gives. Residuals may hold its memory, and it may be
  // large, so the autograd node decides what to do: see autograd/snapshot.h.
  bool may_change;
  // Some branch or loop computes a tensor as large, so a copy costs no more than one of its calls.
  bool is_copy_cheap;
};

// `backward` is optimised, and reads forward's nodes as free variables. What the lists among those
// are made from is saved too, since residuals may hold it and a replay will read it.
std::vector<Saving> saved_by_segment(const Forward& forward, const SegmentCalls& segment,
                                     Graph* backward);

}  // namespace anf
