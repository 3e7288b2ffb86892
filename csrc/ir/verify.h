#pragma once

#include "ir/graph.h"

namespace anf {

// Throws an Error that names the first fault in what `root` can reach: an unfilled hole, a cycle,
// a variable used outside its scope, or a call with the wrong number of operands.
void verify(Graph* root);

// The same, but the root may read another graph's nodes, as a backward does until it is closed. A
// fault is then the pass's own, and is reported as an internal error under its name.
void verify_after(const char* pass, Graph* root);

}  // namespace anf
