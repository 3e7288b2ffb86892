#include "lower/loop/walk.h"

#include <algorithm>

namespace anf::vm::loop {
namespace {

void walk_from(int64_t dim, Frame& frame, const Shape& shape, const std::vector<Array>& arrays,
               const ir::Values& pointers, const std::function<void(const ir::Values&)>& visit) {
  if (dim == std::ssize(shape)) return visit(pointers);
  frame.builder.repeat(frame.value_of(shape[dim]), [&](ir::Value i) {
    ir::Values inner = pointers;
    for (size_t n = 0; n < arrays.size(); ++n) {
      const int64_t own = dim - (std::ssize(shape) - arrays[n].rank());
      if (own >= 0 && arrays[n].sizes[own] != 1)
        inner[n] = stepped(frame, arrays[n], own, pointers[n], i);
    }
    walk_from(dim + 1, frame, shape, arrays, inner, visit);
  });
}

}  // namespace

void each_element(Frame& frame, const Shape& shape, const std::vector<Array>& arrays,
                  const std::function<void(const ir::Values& pointers)>& visit) {
  if (frame.plan.lanes && std::ranges::count(shape, frame.plan.lanes->count) > 0)
    throw NoCode("a walk across the lanes");
  frame.count_work(product_of(shape));
  ir::Values pointers;
  for (const Array& array : arrays) pointers.push_back(array.data());
  walk_from(0, frame, shape, arrays, pointers, visit);
}

}  // namespace anf::vm::loop
