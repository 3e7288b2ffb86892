// Where a tensor's elements lie while a trip runs.
//
// Views change only this description. So do pads, cats and the gradients of slices, whose results
// are pieces of other arrays: a stencil then reads its neighbours in place, and so does its
// gradient.
#pragma once

#include "lower/loop/frame.h"

namespace anf::vm::loop {

// Whether a gradient is there. Nothing stands for "always".
using Presence = std::optional<ir::Value>;

Presence both(const Presence& a, const Presence& b);
Presence either(const Presence& a, const Presence& b);

struct Array {
  // Supplies the elements from `begin` up to `end` in each dimension.
  struct Piece {
    ir::Value data;  // Where the array's first element would be, which may be outside the piece.
    Shape strides;
    Shape begin, end;
    int buffer = -1;  // In the body's pool, if the memory is the body's to reuse.
    Presence present;
  };

  static Array plain(const TensorType& type, ir::Value data, int buffer = -1);
  static Array filled(DType dtype, Shape sizes, double fill) {
    return {dtype, std::move(sizes), {}, fill};
  }

  int64_t rank() const { return std::ssize(sizes); }
  // One piece has every element.
  bool is_plain() const;
  // These are for a plain one.
  ir::Value data() const { return pieces[0].data; }
  const Shape& strides() const { return pieces[0].strides; }
  TensorType type() const { return {dtype, c10::kCPU, sizes, strides()}; }

  DType dtype = DType::Float;
  Shape sizes;
  std::vector<Piece> pieces;
  double fill = 0;    // Where no piece reaches.
  bool adds = false;  // Pieces may overlap, and are summed.
  Presence present;   // If it is absent, its memory may hold anything.
};

// A pointer into a plain array, some steps further along one of its dimensions.
ir::Value stepped(Frame& frame, const Array& plain, int64_t dim, ir::Value pointer,
                  ir::Value steps);

// A plain array's memory, as another type.
Array viewed(Frame& frame, const Array& base, const TensorType& type, const Size& offset);
Array slice_of(Frame& frame, const Array& plain, int64_t dim, int64_t start, int64_t length);
Array transposed(const Array& matrix);
// Its stride is then negative, which only nests can read.
Array reversed(Frame& frame, const Array& plain, int64_t dim);
Array diagonal_of(Frame& frame, const Array& plain, int64_t offset, int64_t rows, int64_t columns);

// Parts of a plain array, at a run-time index. They give up if it is out of range.
Array select_at(Frame& frame, const Array& plain, int64_t dim, ir::Value index);
Array slice_at(Frame& frame, const Array& plain, int64_t dim, ir::Value start, ir::Value end,
               const Size& length);

// The elements from `start` on, along a dimension whose size is a constant. Past either end of the
// array they are its fill.
Array window(Frame& frame, Array array, int64_t dim, int64_t start, int64_t length);
Array unsqueezed(Array array, int64_t dim);
// Gives `whole` the pieces of an array of the same sizes and fill.
void add_pieces(Array& whole, const Array& part);

}  // namespace anf::vm::loop
