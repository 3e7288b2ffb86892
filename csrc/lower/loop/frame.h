// The function that a loop is being written as: its builder, its words and its scratch memory.
#pragma once

#include <stdexcept>

#include "kernels/ir/builder.h"
#include "runtime/native_loop.h"

namespace anf::vm::loop {

namespace ir = kernels::ir;

// Names a construct that has no machine code. The VM then runs the loop.
struct NoCode : std::runtime_error {
  using runtime_error::runtime_error;
};

ir::Scalar scalar_of(DType dtype);
inline int64_t item_bytes(DType dtype) { return static_cast<int64_t>(c10::elementSize(dtype)); }

class Frame {
 public:
  Frame(NativeLoop& plan, int vector_bytes) : plan(plan), vector_bytes(vector_bytes) {}

  int add_word() { return plan.words++; }
  ir::Value address(int word) { return ir::offset(builder.arguments(), int64_t{8} * word); }
  ir::Value read(int word, ir::Scalar scalar) { return ir::load({scalar}, {address(word)}); }

  ir::Value value_of(const Size& size);
  // New memory, which lasts for one trip.
  ir::Value scratch(const Size& bytes);
  void call(std::shared_ptr<const kernels::Kernel> kernel, const ir::Values& pointers);
  // Notes some work, and refuses a function that would be too large to be worth compiling.
  void count_work(const Size& elements);

  int lanes(ir::Scalar scalar) const { return vector_bytes / static_cast<int>(bytes_of(scalar)); }

  ir::Builder builder;
  NativeLoop& plan;
  const int vector_bytes;
};

}  // namespace anf::vm::loop
