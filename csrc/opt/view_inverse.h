// How a write to a view reaches the memory around it.
#pragma once

#include "ops/expr.h"

namespace anf {

// The new value of `parent` once `view`, a view of it, holds `value`. `operands` stand for those
// of the view's call, since an index may have been computed from a tensor that is written too.
Expr write_through(const Node* view, NodeSpan operands, const Expr& parent, const Expr& value);

// Sizes, strides and offset within a block of memory.
struct Window {
  const TensorType& type;
  int64_t offset;
};

// The new value of `other` once the tensor that overlaps it holds `value`.
Expr write_overlap(const Window& written, const Expr& value, const Window& seen, const Expr& other);

}  // namespace anf
