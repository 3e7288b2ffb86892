// Turns a Hessian for each sample of a vmap into nested gradients over rows.
//
//   vmap(hessian(f))(xs)   =>   g = grad(vmap(f)(xs).sum(), xs)
//                               stack([grad(g[:, i].sum(), xs) for i in ...])
//
// A trace of the result is then a Laplacian like any other.
#pragma once

#include "ir/graph.h"

namespace anf::taylor {

// Returns whether every jvp and vmap is gone, and some Jacobian was rewritten. If not, the graph is
// of no further use. It ends optimised.
bool rewrite_sample_hessians(Graph* root);

}  // namespace anf::taylor
