// Whether a tensor needs a gradient, where that depends on the path that a run takes.
//
// After `h = zeros(3); for x in xs: h = cell(h, x)`, h needs one unless the loop made no trip. A
// tensor for which that is in doubt gets a bool, its flag, which follows it through branches, loops
// and recursions. A list or a closure has one flag, which is true if any entry's is.
#pragma once

#include "ir/graph.h"

namespace anf {

// If any of the root's results is in doubt, appends a flag for each of them, and returns true.
// Control calls gain the arguments and results that this takes. Every body must be lifted.
bool add_history_flags(Graph* root, const std::vector<bool>& requires_grad);

}  // namespace anf
