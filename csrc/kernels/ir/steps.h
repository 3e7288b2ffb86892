// A list of steps, for one element or one vector of them.
#pragma once

#include <span>

#include "kernels/ir/builder.h"

namespace anf::kernels::ir {

// Gives a value for each of the `wanted` steps, and for those that they need, at its position. Each
// has this type, but a mask stays one. `read` gives an input by its number.
Values compute_steps(Builder& builder, std::span<const Step> steps, std::span<const int> wanted,
                     Type type, const std::function<Value(int)>& read);

}  // namespace anf::kernels::ir
