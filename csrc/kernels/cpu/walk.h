// Copies and sums between two small strided arrays, with no plan beyond merging dimensions.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <span>

#include "kernels/region.h"

namespace anf::kernels::cpu {

// Elements. Past this, wider vectors and threads repay the cost of calling ATen.
inline constexpr int64_t kMaxWalk = 32'768;

class Walk {
 public:
  using Numbers = std::span<const int64_t>;

  // Strides are in elements. No size is 0.
  Walk(Numbers sizes, Numbers to, Numbers from);

  void copy(void* to, const void* from, int64_t element_bytes) const;
  void add(void* to, const void* from, Element element) const;

 private:
  struct Axis {
    int64_t size, to, from;
  };

  template <class T, class Run>
  void each_run(const Axis* axis, T* to, const T* from, Run run) const;
  template <class T>
  void copy_as(void* to, const void* from) const;
  template <class T>
  void add_as(void* to, const void* from) const;

  c10::SmallVector<Axis, 4> axes_;  // Outermost first, and at least two.
};

}  // namespace anf::kernels::cpu
