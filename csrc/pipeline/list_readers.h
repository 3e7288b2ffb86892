// Keeps the gradient of one result with respect to another, where a list goes round the first:
//
//   y, r = loop(K_f, x)
//   g = loop(back_f, 2 * y, r)
//
// An edge between autograd nodes holds a tensor, so a list's reader shares a node with its maker.
// But if y and g are both results, an edge must lead from g's node to y's. The reader therefore
// gets a list of its own, from a copy of the maker.
#pragma once

#include "ir/graph.h"

namespace anf {

// `graph` is optimised. There is a flag for each of its parameters.
void separate_list_readers(Graph* graph, const std::vector<bool>& requires_grad);

}  // namespace anf
