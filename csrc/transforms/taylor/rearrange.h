// Sees through the views and transposes that hide where the rows are.
//
// einsum and matmul move the rows out of dimension 0 and back, and so does (w @ x.T).T.
#pragma once

#include "transforms/taylor/algebra.h"

namespace anf::taylor {

// A tensor with the same elements as the call's result, in order, that is nearer to the work that
// made them. It may be the call itself. No pinned tensor is passed over.
Node* without_rearrangement(Algebra& algebra, Node* call);

}  // namespace anf::taylor
