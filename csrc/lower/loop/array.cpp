#include "lower/loop/array.h"

#include <algorithm>

#include "kernels/ir/elementary.h"

namespace anf::vm::loop {
namespace {

int64_t constant_of(const Size& size) {
  if (!size.constant()) throw NoCode("a pad or a cat along a size that varies");
  return *size.constant();
}

Array moved(Frame& frame, Array plain, int64_t dim, ir::Value steps) {
  plain.pieces[0].data = stepped(frame, plain, dim, plain.data(), steps);
  return plain;
}

}  // namespace

Presence both(const Presence& a, const Presence& b) {
  if (!a || !b || a->id == b->id) return a ? a : b;
  return *a & *b;
}

Presence either(const Presence& a, const Presence& b) {
  return a && b ? Presence(*a | *b) : Presence();
}

Array Array::plain(const TensorType& type, ir::Value data, int buffer) {
  const Piece whole{data, type.strides.value(), Shape(type.sizes.size()), type.sizes, buffer};
  return {type.dtype, type.sizes, {whole}};
}

bool Array::is_plain() const {
  return pieces.size() == 1 && !pieces[0].present && pieces[0].end == sizes &&
         pieces[0].begin == Shape(sizes.size());
}

Array viewed(Frame& frame, const Array& base, const TensorType& type, const Size& offset) {
  const ir::Value data = ir::offset(base.data(), frame.value_of(offset * item_bytes(base.dtype)));
  Array view = Array::plain(type, data, base.pieces[0].buffer);
  view.present = base.present;
  return view;
}

ir::Value stepped(Frame& frame, const Array& plain, int64_t dim, ir::Value pointer,
                  ir::Value steps) {
  const ir::Value stride = frame.value_of(plain.strides()[dim] * item_bytes(plain.dtype));
  return ir::offset(pointer, steps * stride);
}

Array slice_of(Frame& frame, const Array& plain, int64_t dim, int64_t start, int64_t length) {
  TensorType type = plain.type();
  type.sizes[dim] = length;
  return viewed(frame, plain, type, plain.strides()[dim] * start);
}

Array transposed(const Array& matrix) {
  Array view = matrix;
  Array::Piece& piece = view.pieces[0];
  for (Shape* pair : {&view.sizes, &piece.strides, &piece.end}) std::ranges::reverse(*pair);
  return view;
}

Array reversed(Frame& frame, const Array& plain, int64_t dim) {
  TensorType type = plain.type();
  (*type.strides)[dim] = plain.strides().at(dim) * -1;
  return viewed(frame, plain, type, plain.strides()[dim] * (plain.sizes[dim] - 1));
}

Array diagonal_of(Frame& frame, const Array& plain, int64_t offset, int64_t rows, int64_t columns) {
  rows += rows < 0 ? plain.rank() : 0;
  columns += columns < 0 ? plain.rank() : 0;
  if (offset != 0) throw NoCode("a diagonal other than the main one");
  TensorType type{plain.dtype, c10::kCPU, {}, Shape()};
  for (int64_t d = 0; d < plain.rank(); ++d) {
    if (d == rows || d == columns) continue;
    type.sizes.push_back(plain.sizes[d]);
    type.strides->push_back(plain.strides()[d]);
  }
  type.sizes.push_back(minimum(plain.sizes.at(rows), plain.sizes.at(columns)));
  type.strides->push_back(plain.strides()[rows] + plain.strides()[columns]);
  return viewed(frame, plain, type, 0);
}

Array select_at(Frame& frame, const Array& plain, int64_t dim, ir::Value index) {
  const ir::Value size = frame.value_of(plain.sizes[dim]);
  const ir::Value zero = frame.builder.integer(0);
  index = select(index < zero, index + size, index);
  frame.builder.require((zero <= index) & (index < size), ir::kGivesUp);
  TensorType type = plain.type();
  type.sizes.erase(type.sizes.begin() + dim);
  type.strides->erase(type.strides->begin() + dim);
  return viewed(frame, moved(frame, plain, dim, index), type, 0);
}

Array slice_at(Frame& frame, const Array& plain, int64_t dim, ir::Value start, ir::Value end,
               const Size& length) {
  const ir::Value is_inside = (frame.builder.integer(0) <= start) & (start <= end) &
                              (end <= frame.value_of(plain.sizes[dim]));
  frame.builder.require(is_inside & equal(end - start, frame.value_of(length)), ir::kGivesUp);
  TensorType type = plain.type();
  type.sizes[dim] = length;
  return viewed(frame, moved(frame, plain, dim, start), type, 0);
}

Array window(Frame& frame, Array array, int64_t dim, int64_t start, int64_t length) {
  array.sizes[dim] = length;
  for (Array::Piece& piece : array.pieces) {
    const Size shift = piece.strides[dim] * start * item_bytes(array.dtype);
    piece.data = ir::offset(piece.data, frame.value_of(shift));
    piece.begin[dim] = std::max<int64_t>(constant_of(piece.begin[dim]) - start, 0);
    piece.end[dim] = std::min(constant_of(piece.end[dim]) - start, length);
  }
  std::erase_if(array.pieces, [&](const Array::Piece& piece) {
    return piece.begin[dim].is_at_least(piece.end[dim]);
  });
  return array;
}

Array unsqueezed(Array array, int64_t dim) {
  const auto insert = [dim](Shape& shape, int64_t size) {
    shape.insert(shape.begin() + dim, size);
  };
  insert(array.sizes, 1);
  for (Array::Piece& piece : array.pieces) {
    insert(piece.strides, 0);
    insert(piece.begin, 0);
    insert(piece.end, 1);
  }
  return array;
}

void add_pieces(Array& whole, const Array& part) {
  whole.adds |= part.adds;
  whole.pieces.insert(whole.pieces.end(), part.pieces.begin(), part.pieces.end());
}

}  // namespace anf::vm::loop
