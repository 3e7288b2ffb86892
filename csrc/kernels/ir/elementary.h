// The steps of ops/steps.h in the kernel IR, elementary functions included, for any count of lanes.
#pragma once

#include "kernels/ir/builder.h"
#include "ops/steps.h"

namespace anf::kernels::ir {

// The status with which a function gives up: on an error, or on a rare value.
// Whoever called it then does the same work in another way.
inline constexpr int kGivesUp = 1;

// Operands are floats of one type. A comparison gives Bools, which is also what Where starts with.
Value compute(Math math, const Values& operands);

// By products and a root, if the exponent is a small multiple of a half.
std::optional<Value> power(Value base, double exponent);

}  // namespace anf::kernels::ir
