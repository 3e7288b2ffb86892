// Operators that Taylor mode sees as compositions of element-wise and linear ones.
#pragma once

#include "transforms/taylor/algebra.h"

namespace anf::taylor {

// A tensor whose elements, in order, have the same derivatives as those of the result. Or null.
Node* formula_of(Algebra& algebra, Node* call);

}  // namespace anf::taylor
