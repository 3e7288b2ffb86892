// Loops that take one element at a time, for work that has no form on vectors.
#pragma once

#include "lower/loop/array.h"

namespace anf::vm::loop {

// Calls `visit` at each position of the shape, in row-major order, with a pointer into each array.
// The arrays are plain, and are broadcast to the shape.
void each_element(Frame& frame, const Shape& shape, const std::vector<Array>& arrays,
                  const std::function<void(const ir::Values& pointers)>& visit);

inline ir::Value element_at(const Array& array, ir::Value pointer) {
  return ir::load({scalar_of(array.dtype)}, {pointer});
}

}  // namespace anf::vm::loop
