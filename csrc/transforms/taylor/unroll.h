// Writes out the loops over dimensions, so that each column of a gradient is read by a constant.
#pragma once

#include "ir/graph.h"

namespace anf::taylor {

// Unrolls each counted loop that takes gradients with respect to tensors from outside it, and then
// the lists that it fills and the loops that read those. The graph ends optimised.
void unroll_gradient_loops(Graph* root);

}  // namespace anf::taylor
