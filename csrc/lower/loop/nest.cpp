#include "lower/loop/nest.h"

#include <algorithm>

#include "kernels/cpu/region.h"
#include "kernels/ir/nest.h"

namespace anf::vm::loop {
namespace {

// The piece, broadcast to the shape.
ir::Nest::Stream stream_of(const Array& array, const Array::Piece& piece, const Shape& shape) {
  ir::Nest::Stream stream{piece.data, scalar_of(array.dtype), {}, {}, {}, piece.present};
  const int64_t missing = std::ssize(shape) - array.rank();
  for (int64_t d = -missing; d < array.rank(); ++d) {
    const bool is_broadcast = d < 0 || array.sizes[d] == 1;
    const bool is_to_end = is_broadcast || piece.end[d] == array.sizes[d];
    stream.strides.push_back(is_broadcast ? 0 : piece.strides[d]);
    stream.begin.push_back(is_broadcast ? 0 : piece.begin[d]);
    stream.end.push_back(is_to_end ? shape[d + missing] : piece.end[d]);
  }
  return stream;
}

ir::Nest::Input input_of(const Nest::Input& input, const Shape& shape) {
  const auto* array = std::get_if<Array>(&input);
  if (!array) return {.number = std::get<ir::Value>(input)};
  ir::Nest::Input found{{}, scalar_of(array->dtype), array->fill, array->adds};
  for (const Array::Piece& piece : array->pieces)
    found.pieces.push_back(stream_of(*array, piece, shape));
  return found;
}

// Leaves a nest that has the loop's lanes with just the block's. Gives the symbol for its units.
std::optional<Size> narrow_to_block(Frame& frame, ir::Nest& nest) {
  std::optional<NativeLoop::Lanes>& lanes = frame.plan.lanes;
  const auto found = lanes ? std::ranges::find(nest.shape, lanes->count) : nest.shape.end();
  if (!lanes || found == nest.shape.end()) return std::nullopt;
  const auto dim = found - nest.shape.begin();
  lanes->widest = std::max(lanes->widest, product_of(nest.shape).hint() / lanes->count.hint());
  const Size units = kernels::cpu::share_of_rows(lanes->count.hint() / lanes->unit);
  *found = units * lanes->unit;
  const ir::Value first = frame.read(lanes->first, ir::Scalar::I64);
  const auto narrow = [&](ir::Nest::Stream& stream) {
    if (stream.begin[dim] != 0 || stream.end[dim] != lanes->count)
      throw NoCode("a part of the lanes");
    stream.end[dim] = *found;
    stream.data = ir::offset(
        stream.data, first * frame.value_of(stream.strides[dim] * bytes_of(stream.element)));
  };
  for (ir::Nest::Input& input : nest.inputs) std::ranges::for_each(input.pieces, narrow);
  for (ir::Nest::Output& output : nest.outputs) narrow(output.to);
  return units;
}

Nest nest_for(const Array& to) {
  return {to.sizes, to.dtype == DType::Bool ? ir::Scalar::F32 : scalar_of(to.dtype)};
}

}  // namespace

int Nest::add_input(Input input) {
  inputs.push_back(std::move(input));
  return steps.add({Math::Load, {static_cast<int>(inputs.size()) - 1}});
}

void emit(Frame& frame, const Nest& nest) {
  if (nest.outputs.empty()) return;
  ir::Nest loops{nest.shape, nest.compute, nest.steps.list};
  for (const Nest::Input& input : nest.inputs) loops.inputs.push_back(input_of(input, nest.shape));
  for (const Nest::Output& output : nest.outputs) {
    loops.outputs.push_back({output.step, stream_of(output.to, output.to.pieces[0], nest.shape),
                             output.reduction, output.scale});
  }
  const std::optional<Size> units = narrow_to_block(frame, loops);
  const Size work = units ? 1 : product_of(nest.shape);
  nest.is_product ? frame.count_products(work) : frame.count_work(work);
  const auto value_of = [&](const Size& size) {
    const std::optional<Size> times = units ? divide_exactly(size, *units) : std::nullopt;
    if (!times) return frame.value_of(size);
    return frame.read(frame.plan.lanes.value().units, ir::Scalar::I64) * frame.value_of(*times);
  };
  ir::Target target{frame.builder, frame.vector_bytes, value_of};
  // Memory can become registers only if no loop walks it.
  constexpr int64_t kMostUnrolled = 128;
  if (frame.is_small(product_of(nest.shape) * bytes_of(nest.compute)))
    target.most_unrolled = kMostUnrolled;
  ir::emit(target, loops);
}

void emit_copy(Frame& frame, const Nest::Input& from, const Array& to) {
  Nest nest = nest_for(to);
  nest.outputs.push_back({nest.add_input(from), to});
  emit(frame, nest);
}

void emit_add(Frame& frame, const Array& from, const Array& to) {
  Nest nest = nest_for(to);
  const Step sum{Math::Add, {nest.add_input(to), nest.add_input(from)}};
  nest.outputs.push_back({nest.steps.add(sum), to});
  emit(frame, nest);
}

}  // namespace anf::vm::loop
