// Forward mode, as a rewriting of the program.
//
//   jvp(ys, xs, tangents) = how each y changes as the xs move along their tangents, or zero
//
// The calls that lead to the ys stay where they are, and each gains calls for its tangent. A loop,
// branch or recursion gains arguments and results, so it still runs once. The output is ordinary
// IR, to which K, vmap and jvp itself apply. A tangent passes `no_grad` and stops at `detach`.
#pragma once

#include "ir/graph.h"

namespace anf {

// Expands each `jvp` that depends on no other request. Returns whether there was any.
bool expand_jvps(Graph* root);

}  // namespace anf
