// The function that a loop is being written as: its builder, its words and its scratch memory.
#pragma once

#include <stdexcept>

#include "kernels/ir/builder.h"
#include "kernels/ir/promote.h"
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
  static constexpr size_t kMaxValues = 12'000;  // LLVM takes about half a second over these.

  Frame(NativeLoop& plan, int vector_bytes) : plan(plan), vector_bytes(vector_bytes) {}

  int add_word() { return plan.words++; }
  ir::Value address(int word) { return ir::offset(builder.arguments(), int64_t{8} * word); }
  ir::Value read(int word, ir::Scalar scalar) { return ir::load({scalar}, {address(word)}); }

  ir::Value value_of(const Size& size);
  // New memory, which lasts for one trip.
  ir::Value scratch(const Size& bytes);
  ir::Value cell(ir::Scalar scalar) { return scratch(bytes_of(scalar)); }
  // Whether scratch memory of this size is kept in registers, where it can be.
  bool is_small(const Size& bytes) const {
    return bytes.constant() && bytes.hint() <= int64_t{4} * vector_bytes;
  }
  // Lets the VM make room in inner lists, and look for Ctrl-C.
  void pause();
  void call(std::shared_ptr<const kernels::Kernel> kernel, const ir::Values& pointers);
  // Notes some work, and refuses a function that would be too large to be worth compiling.
  void count_work(const Size& elements);

  // With this much work for each element, threads pay sooner.
  void count_products(const Size& products) { count_work(floor_divide(products, 16)); }

  int lanes(ir::Scalar scalar) const { return vector_bytes / static_cast<int>(bytes_of(scalar)); }

  ir::Function finish();

  ir::Builder builder;
  NativeLoop& plan;
  const int vector_bytes;

 private:
  void call(int function, ir::Value first, ir::Value second);

  std::vector<ir::Private> small_;
};

}  // namespace anf::vm::loop
