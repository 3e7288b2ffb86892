// Element-wise steps and reductions over one shape, on arrays.
#pragma once

#include <variant>

#include "lower/loop/array.h"
#include "ops/elementwise.h"

namespace anf::vm::loop {

struct Nest {
  using Input = std::variant<Array, ir::Value>;  // Broadcast to the shape, or one number.

  struct Output {
    int step;
    Array to;  // Plain, and of the nest's rank. It has size 1 where it is reduced.
    Math reduction = Math::Add;
    double scale = 1;
  };

  // Returns the step that loads it.
  int add_input(Input input);

  Shape shape;
  ir::Scalar compute = ir::Scalar::F32;
  Steps steps;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  bool is_product = false;  // It works many times on each element that it reads.
};

void emit(Frame& frame, const Nest& nest);

// `to` is plain. Neither looks at whether an array is there.
void emit_copy(Frame& frame, const Nest::Input& from, const Array& to);
void emit_add(Frame& frame, const Array& from, const Array& to);

}  // namespace anf::vm::loop
