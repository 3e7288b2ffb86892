// Gives what a rule returns the sizes and the dtype of its input.
#pragma once

#include "ops/expr.h"

namespace anf {

// Undoes broadcasting and type promotion. A real input keeps the real part.
Expr unbroadcast_and_cast(const Expr& gradient, const Expr& input);

// CheckBprop: as unbroadcast_and_cast(), for the results of a user's rule. A wrong count, or a
// result that isn't a tensor which the input broadcasts to, is an Error that names the rule.
Nodes check_bprop(const Expr& gradients, const Expr& inputs, const std::string& rule);

}  // namespace anf
