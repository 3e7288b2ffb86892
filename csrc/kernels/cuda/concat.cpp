// Concatenations and the gradients of slices. Each element of the result has a thread, which finds
// the part that it lies in, so the gaps need no launch of their own.
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/writer.h"

namespace anf::kernels::cuda {
namespace {

// The part's element at this position of the result, if it has one there. A slice's strides fall
// from first to last, and each exceeds the reach of those after it, so division finds the indices.
ir::Value read_part(Writer& writer, int word, const SymbolicConcat::Part& part, ir::Value position,
                    ir::Value otherwise) {
  const ir::Value zero = writer.builder.integer(0);
  ir::Value left = position - writer.value_of(part.offset);
  ir::Value is_inside = zero <= left;
  ir::Values at;
  for (size_t d = 0; d < part.sizes.size(); ++d) {
    const ir::Value stride = writer.value_of(part.to[d]);
    at.push_back(part.sizes[d] == 1 ? zero : left / stride);
    left = left - at.back() * stride;
    is_inside = is_inside & (at.back() < writer.value_of(part.sizes[d]));
  }
  const ir::Value pointer = writer.address(writer.word(word, ir::Scalar::Pointer),
                                           otherwise.type().scalar, at, part.from);
  return ir::load(otherwise.type(), {pointer, {}, is_inside & equal(left, zero)}, otherwise);
}

class ConcatKernel final : public Kernel {
 public:
  ConcatKernel(Routine::Bound routine, size_t operands, int64_t count)
      : routine_(std::move(routine)), operands_(operands), count_(count) {}

  void run(void* const* pointers) const override {
    Words words;
    for (size_t i = 0; i < operands_; ++i) words.push_back(reinterpret_cast<intptr_t>(pointers[i]));
    routine_.launch(blocks_for(count_), std::move(words));
  }

 private:
  Routine::Bound routine_;
  size_t operands_;
  int64_t count_;
};

}  // namespace

KernelMaker prepare(const SymbolicConcat& concat, c10::Device device, Module& module) {
  const auto parts = static_cast<int>(concat.parts.size());
  const ir::Scalar bits = concat.element_bytes == 2   ? ir::Scalar::F16
                          : concat.element_bytes == 4 ? ir::Scalar::I32
                                                      : ir::Scalar::I64;
  Writer writer(parts + 1);
  writer.for_each(concat.count, [&](ir::Value position) {
    ir::Value value = writer.builder.integer(0, {bits});
    for (int i = 0; i < parts; ++i) value = read_part(writer, i, concat.parts[i], position, value);
    ir::store({writer.address(writer.word(parts, ir::Scalar::Pointer), bits, {position}, {1})},
              value);
  });
  return [routine = std::move(writer).finish(module, device), parts,
          count = concat.count](SymbolValues values) {
    return std::make_shared<const ConcatKernel>(routine.at(values), parts + 1, count.at(values));
  };
}

}  // namespace anf::kernels::cuda
