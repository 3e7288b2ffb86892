// The calls that keep rows apart: dimension 0 of the result follows dimension 0 of the operands.
#pragma once

#include "transforms/taylor/algebra.h"

namespace anf::taylor {

struct Link {
  enum class Sort : uint8_t {
    Unknown,      // It may mix rows, or Taylor mode has no way through it.
    Reshape,      // The operand's elements, in order.
    Formula,      // The operand's derivatives, in order. formulas.h builds it from simpler calls.
    Expand,       // The operand, broadcast to the result's sizes.
    Linear,       // The same call serves for derivatives, with any number of rows.
    Elementwise,  // slopes.h has its derivatives.
    Determinant,  // The logarithm of the absolute value of each matrix's.
  };

  bool keeps_order() const { return sort == Sort::Reshape || sort == Sort::Formula; }

  Sort sort = Sort::Unknown;
  Nodes operands;  // The tensors that may carry rows.
  Nodes fixed;     // These must not depend on the coordinates.
};

Link link_of(Algebra& algebra, Node* call);

// A linear call again, with other tensors for its link's operands.
Node* call_linear(Algebra& algebra, const Node* call, const Nodes& operands);

// Whether a linear call may leave some elements of its operands unread.
bool drops_elements(const Node* call);

}  // namespace anf::taylor
