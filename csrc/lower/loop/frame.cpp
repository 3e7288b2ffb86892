#include "lower/loop/frame.h"

#include <algorithm>

#include "kernels/ir/elementary.h"

namespace anf::vm::loop {

ir::Scalar scalar_of(DType dtype) {
  if (dtype == DType::Float) return ir::Scalar::F32;
  if (dtype == DType::Double) return ir::Scalar::F64;
  if (dtype == DType::Long) return ir::Scalar::I64;
  if (dtype == DType::Int) return ir::Scalar::I32;
  if (dtype == DType::Bool) return ir::Scalar::Bool;
  throw NoCode("a tensor of " + dtype_name(dtype));
}

ir::Value Frame::value_of(const Size& size) {
  if (const auto known = size.constant()) return builder.integer(*known);
  if (size.is_unknown()) throw NoCode("a size that nothing names");
  auto found = std::ranges::find(plan.sizes, size, &NativeLoop::Evaluated::size);
  if (found == plan.sizes.end()) found = plan.sizes.insert(found, {add_word(), size});
  return read(found->word, ir::Scalar::I64);
}

ir::Value Frame::scratch(const Size& bytes) {
  constexpr int64_t kLine = 64;
  if (const auto known = bytes.constant()) {
    const int64_t start = plan.scratch_bytes;
    plan.scratch_bytes += (*known + kLine - 1) / kLine * kLine;
    const ir::Value memory = ir::offset(read(NativeLoop::kScratch, ir::Scalar::Pointer), start);
    if (is_small(bytes)) small_.push_back({memory.id, *known});
    return memory;
  }
  if (bytes.is_unknown()) throw NoCode("a size that nothing names");
  plan.buffers.push_back({add_word(), bytes});
  return read(plan.buffers.back().word, ir::Scalar::Pointer);
}

void Frame::call(std::shared_ptr<const kernels::Kernel> kernel, const ir::Values& pointers) {
  if (plan.run_kernel < 0) plan.run_kernel = add_word();
  const int word = plan.kernels.emplace_back(add_word(), std::move(kernel)).first;
  const int first = plan.words;
  for (const ir::Value& pointer : pointers) ir::store({address(add_word())}, pointer);
  call(plan.run_kernel, read(word, ir::Scalar::Pointer), address(first));
}

void Frame::pause() {
  if (plan.pause < 0) {
    plan.pause = add_word();
    add_word();
  }
  call(plan.pause, read(plan.pause + 1, ir::Scalar::Pointer), builder.arguments());
}

void Frame::call(int function, ir::Value first, ir::Value second) {
  const ir::Values operands = {read(function, ir::Scalar::Pointer), first, second};
  const ir::Value status = builder.add(ir::Op::Call, {ir::Scalar::I32}, operands);
  builder.require(equal(status, status.like(0)), ir::kGivesUp);
}

ir::Function Frame::finish() { return promote(std::move(builder).finish(), small_, vector_bytes); }

void Frame::count_work(const Size& elements) {
  if (builder.size() > kMaxValues) throw NoCode("a long body");
  if (elements.is_unknown()) throw NoCode("a size that nothing names");
  if (elements.constant() > NativeLoop::most_elements()) throw NoCode("a large tensor");
  if (std::ranges::count(plan.extents, elements) == 0) plan.extents.push_back(elements);
}

}  // namespace anf::vm::loop
