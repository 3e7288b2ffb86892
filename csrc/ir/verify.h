#pragma once

#include "ir/graph.h"

namespace anf {

// Throws an Error that names the first fault in what `root` can reach: an unfilled hole, a cycle,
// a variable used outside its scope, or a call with the wrong number of operands.
void verify(Graph* root);

}  // namespace anf
