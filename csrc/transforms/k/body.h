// K of one body of a call of graphs. k_transform.h has the equations.
#pragma once

#include "transforms/k/k_transform.h"

namespace anf {

// A list, which is zero while it is empty.
inline Type residuals_type() { return Type(Kind::List).or_zero(); }

struct BodyPair {
  Graph* forward;   // A copy of the body, which gains its residuals as a last result.
  Graph* backward;  // Empty so far.
  Op caller;        // In a loop, the residuals are one more carry.
};

// Backward takes these, in order:
//
//   go, position    only in a loop: whether trips are left, and where the last one's residuals end
//   douts...        one for each result
//   sums...         the gradient so far of each argument that is no carry, to be added to in place
//   residuals
//   arguments...    those that are no carries. `is_read` is set for each that it reads.
//
// It gives the sums, or in a loop everything before the residuals.
//
// The result says of each argument whether a rule reads it on every path, so that eager saves it.
std::vector<bool> transform_body(KTransform& k, const BodyPair& body,
                                 const std::vector<bool>& is_active, std::vector<bool>& is_read);

}  // namespace anf
