#include "pipeline/strides.h"

#include <algorithm>
#include <numeric>

namespace anf {

StridePattern::StridePattern(const at::Tensor& tensor, const Shape& sizes, bool gaps_vary)
    : actual_(tensor.strides()) {
  if (tensor.is_contiguous()) return;
  order_.resize(sizes.size());
  codes_.resize(sizes.size());
  std::iota(order_.rbegin(), order_.rend(), 0);
  std::ranges::stable_sort(order_, {}, [&](int64_t d) { return actual_[d]; });
  int64_t inner = -1;
  for (const int64_t d : order_) {
    if (sizes[d] == 1 || actual_[d] == 0) continue;
    if (inner >= 0 && actual_[d] == actual_[inner] * tensor.size(inner)) {
      codes_[d] = kContinuesFirst - inner;
    } else {
      codes_[d] = gaps_vary && actual_[d] != 1 ? kFree : actual_[d];
    }
    gaps_vary |= !sizes[d].constant();
    inner = d;
  }
}

bool StridePattern::has_free_stride() const { return std::ranges::count(codes_, kFree) > 0; }

Shape StridePattern::strides(const Shape& sizes, int& next_symbol) const {
  if (codes_.empty()) return contiguous_strides(sizes);
  Shape strides(sizes.size());
  for (const int64_t d : order_) {
    if (codes_[d] == kFree) {
      strides[d] = Size(Symbol{next_symbol++, Symbol::Range::AtLeastTwo, actual_[d]});
    } else if (codes_[d] >= 0) {
      strides[d] = codes_[d];
    } else {
      const int64_t inner = kContinuesFirst - codes_[d];
      strides[d] = strides[inner] * sizes[inner];
    }
  }
  return strides;
}

}  // namespace anf
