// Gathers and scatter-adds of rows, with a thread for each element that an index picks.
#include <ATen/Context.h>
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/writer.h"

namespace anf::kernels::cuda {
namespace {

// Its words are the table, the indices, and the rows that are picked or added.
Routine write_picks(const Indexed& work, c10::Device device, Module& module) {
  Writer writer(3);
  const ir::Scalar scalar = scalar_of(work.element);
  const auto pointer = [&](int word) { return writer.word(word, ir::Scalar::Pointer); };
  writer.for_each(work.count * work.width, [&](ir::Value position) {
    const ir::Values at = writer.coordinates(position, Shape{work.count, work.width});
    const ir::Value rows = writer.value_of(work.table_rows);
    const ir::Value zero = writer.builder.integer(0);
    ir::Value index =
        ir::load({}, {writer.address(pointer(1), ir::Scalar::I64, {at[0]}, {work.index_stride})});
    if (work.wraps) index = select(index < zero, index + rows, index);
    writer.builder.require((zero <= index) & (index < rows), 1);
    const ir::Value in_table = writer.address(pointer(0), scalar, {index, at[1]}, {work.width, 1});
    const ir::Value picked = writer.address(pointer(2), scalar, {position}, {1});
    if (work.adds) {
      writer.builder.add_effect(ir::Op::AtomicAdd, {in_table, ir::load({scalar}, {picked})});
    } else {
      ir::store({picked}, ir::load({scalar}, {in_table}));
    }
  });
  return std::move(writer).finish(module, device);
}

// Its words are a table, or null for zeros, and the copy.
Routine write_copy(const Indexed& work, c10::Device device, Module& module) {
  Writer writer(2);
  const ir::Scalar scalar = scalar_of(work.element);
  writer.for_each(work.table_rows * work.width, [&](ir::Value position) {
    const auto element = [&](int word) {
      return writer.address(writer.word(word, ir::Scalar::Pointer), scalar, {position}, {1});
    };
    const ir::Value has_table = convert(writer.word(0, ir::Scalar::I64), ir::Scalar::Bool);
    ir::store({element(1)}, ir::load({scalar}, {element(0), {}, has_table}));
  });
  return std::move(writer).finish(module, device);
}

class IndexedKernel final : public Kernel {
 public:
  IndexedKernel(const Indexed& work, const Routine& picks, const Routine& copy, SymbolValues values)
      : work_(work),
        count_(work.count.at(values)),
        rows_(work.table_rows.at(values)),
        picks_(picks.at(values)),
        copy_(copy.at(values)) {}

  void run(void* const* pointers) const override {
    const auto word = [&](int i) { return reinterpret_cast<intptr_t>(pointers[i]); };
    const int64_t blocks = blocks_for(count_ * work_.width);
    if (!work_.adds) return picks_.launch(blocks, {word(0), word(1), word(2)});
    copy_.launch(blocks_for(rows_ * work_.width), {word(0), word(3)});
    if (at::globalContext().deterministicAlgorithms() && count_ > 0) return add_in_order(pointers);
    picks_.launch(blocks, {word(3), word(1), word(2)});
  }

 private:
  void add_in_order(void* const* pointers) const {
    const c10::Device device = picks_.entry->device();
    const auto tensor = [&](void* data, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                            c10::ScalarType dtype) {
      return at::for_blob(data, sizes)
          .strides(strides)
          .options(at::device(device).dtype(dtype))
          .target_device(device)
          .make_tensor();
    };
    const c10::ScalarType dtype = work_.element == Element::F32 ? at::kFloat : at::kDouble;
    const at::Tensor indices = tensor(pointers[1], {count_}, {work_.index_stride}, at::kLong);
    const at::Tensor terms = tensor(pointers[2], {count_, work_.width}, {work_.width, 1}, dtype);
    const at::Tensor sums = tensor(pointers[3], {rows_, work_.width}, {work_.width, 1}, dtype);
    if (work_.wraps) {
      sums.index_put_(c10::List<std::optional<at::Tensor>>({indices}), terms, true);
    } else {
      sums.index_add_(0, indices, terms);
    }
  }

  Indexed work_;
  int64_t count_, rows_;
  Routine::Bound picks_, copy_;
};

}  // namespace

KernelMaker prepare(const Indexed& work, c10::Device device, Module& module) {
  const Routine picks = write_picks(work, device, module);
  const Routine copy = work.adds ? write_copy(work, device, module) : Routine();
  return [work, picks, copy](SymbolValues values) {
    return std::make_shared<const IndexedKernel>(work, picks, copy, values);
  };
}

}  // namespace anf::kernels::cuda
