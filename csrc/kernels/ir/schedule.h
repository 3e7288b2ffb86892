// Orders the loops of a nest, and chooses the one that vectors lie along. It reads only the nest's
// sizes, strides and steps.
#pragma once

#include "kernels/ir/nest.h"

namespace anf::kernels::ir {

// One loop. The lists have an entry for each stream: every piece that is read, then the outputs.
struct Axis {
  Size extent = 1;
  Shape strides;
  Shape begin, end;

  bool is_bounded(size_t stream) const { return begin[stream] != 0 || end[stream] != extent; }
  // The longest stretch in which no stream begins or ends, for an axis that has bounds.
  std::pair<int64_t, int64_t> interior() const;
  bool has_bounds() const {
    return begin != Shape(begin.size()) || end != Shape(end.size(), extent);
  }
};

class Schedule {
 public:
  Schedule(const Nest& nest, int vector_bytes);

  size_t stream_of(size_t output) const { return streams.size() - outputs_ + output; }
  bool is_reduced_along(size_t output, const Axis& axis) const {
    return axis.strides[stream_of(output)] == 0 && axis.extent != 1;
  }
  // The first level of the innermost loops, if any, through which it is reduced in a register.
  size_t register_level(size_t output) const;
  // How many times each of its elements is stored.
  Size visits(size_t output) const;
  bool reaches_interior(size_t stream) const;
  // Whether it is walked in order over several pages, which repays prefetching.
  bool is_streamed(size_t stream) const;
  // Roughly, for the likely sizes.
  double cycles() const;

  std::vector<const Nest::Stream*> streams;
  std::vector<Axis> axes;  // Outermost first, and at least one.
  size_t vector_level = 0;
  int lanes = 1;
  bool has_interior = false;  // Enough vectors need no bounds to repay code of their own.
  int64_t weight = 0;         // Roughly the instructions of one vector's steps.

 private:
  void sort_axes();
  void merge_axes();
  double cycles_along(const Axis& axis) const;
  bool waits_on_itself() const;
  void move_sums_inside();
  bool is_mostly_interior() const;

  size_t outputs_;
  int full_lanes_;
};

}  // namespace anf::kernels::ir
