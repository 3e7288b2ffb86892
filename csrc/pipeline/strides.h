// A tensor's strides as a pattern that holds for other sizes too.
#pragma once

#include <ATen/core/Tensor.h>

#include "ir/type.h"
#include "pipeline/cache.h"

namespace anf {

// Each stride is a constant, or continues another dimension, or is free: it needs its own symbol.
class StridePattern {
 public:
  // `sizes` are the tensor's, with symbols for those that vary. A gap between rows is taken to be
  // constant if the rows' lengths are, unless `gaps_vary`.
  StridePattern(const at::Tensor& tensor, const Shape& sizes, bool gaps_vary);

  void add_to(Key& key) const {
    key.add(codes_);
    key.add(kEnd);
  }
  bool has_free_stride() const;
  // Free strides get symbols from `next_symbol` on.
  Shape strides(const Shape& sizes, int& next_symbol) const;

 private:
  static constexpr int64_t kFree = -1, kEnd = -2, kContinuesFirst = -3;

  c10::IntArrayRef actual_;
  c10::DimVector order_;  // Innermost first.
  c10::DimVector codes_;  // For each dimension. None for a contiguous tensor.
};

}  // namespace anf
