// The border between planning, which is built once, and isa/, which is built for each instruction
// set. Only function pointers cross it.
#pragma once

#include <cstdint>

#include "kernels/ir/function.h"
#include "kernels/region.h"

namespace anf::kernels::cpu {

enum class Isa : uint8_t { Default, Avx2, Avx512 };

constexpr int64_t vector_bytes(Isa isa) { return 16U << static_cast<unsigned>(isa); }

constexpr int64_t element_bytes(Element element) {
  if (element == Element::Bool) return 1;
  return element == Element::F32 ? 4 : 8;
}

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t row = 0, column = 0;  // Strides

  [[nodiscard]] Matrix from(int64_t i, int64_t j) const {
    return {data == nullptr ? nullptr : data + (i * row + j * column), row, column};
  }
  [[nodiscard]] Matrix transposed() const { return {data, column, row}; }
};

// One thread's part of a Product. The column stride of `out` is 1. That of `addend` is 0 or 1, and
// its data may be null.
template <class T>
struct Multiplication {
  int64_t m = 1, n = 1, k = 1;
  Matrix<const T> left, right, addend;
  Matrix<T> out;
};

template <class T>
using Multiply = void (*)(const Multiplication<T>&);

// Runs rows [begin, end). LayerNormBackward adds to dweight and dbias.
using RowRoutine = void (*)(const Rows&, void* const* pointers, int64_t begin, int64_t end);

using ExtremesRoutine = void (*)(const Extremes&, void* const* pointers);

// Between rows of `width` elements that lie `stride` apart, and a plane of `height` elements for
// each column. The height is a whole number of vectors, and planes are filled up with zeros.
struct Transposition {
  int64_t element_bytes = 4;
  bool to_planes = true;
  int64_t width = 1, stride = 1, height = 1;
};

using TransposeRoutine = void (*)(const Transposition&, int64_t rows, void* to, const void* from);

// Indices of rows of `width` elements.
struct Picks {
  const int64_t* indices = nullptr;
  int64_t count = 0, width = 0;
};

bool are_below(const Picks& picks, int64_t end);  // And not negative.

// to[i] = from[indices[i]], or, if it adds, to[indices[i]] += from[i].
using PickRoutine = void (*)(const Picks&, void* to, const void* from);

// Runs the head that the pointers lead to. With sizes rounded up to whole vectors, `scratch` holds
// 2 (width + kAttentionRows) keys elements.
using AttentionRoutine = void (*)(const Attention&, void* const* pointers, char* scratch);
constexpr int64_t kAttentionRows = 32;

// The files in isa/ define these, and each build instantiates them for its own Isa.
template <Isa>
AttentionRoutine attention_routine(Element element);
template <Isa>
PickRoutine pick_routine(Element element, bool adds);
template <Isa>
ExtremesRoutine extremes_routine(Element element, bool is_largest);
template <Isa>
ir::LibraryFunction library_routine(Math math, ir::Scalar scalar);
template <Isa>
void fuse_multiply_adds(ir::Type type, void* out, const void* a, const void* b, const void* c);
template <Isa>
TransposeRoutine transpose_routine(int64_t element_bytes, bool to_planes);
template <Isa>
RowRoutine row_routine(Element element, RowMath math);
template <Isa, class T>
void multiply_by_panels(const Multiplication<T>& work);
template <Isa, class T>
void multiply_by_dots(const Multiplication<T>& work);  // Both operands are dense along k.
// Rows of `right` and of the addend are dense, and n is a whole number of vectors.
template <Isa, class T>
void multiply_by_strips(const Multiplication<T>& work);
constexpr int64_t kMostStripDepth = 4;

template <class T>
struct Multipliers {
  Multiply<T> by_panels, by_dots, by_strips;
};

struct Routines {
  Isa isa;
  ir::Library library;
  void (*multiply_add)(ir::Type, void*, const void*, const void*, const void*);
  TransposeRoutine (*transpose)(int64_t, bool);
  RowRoutine (*rows)(Element, RowMath);
  ExtremesRoutine (*extremes)(Element, bool);
  AttentionRoutine (*attention)(Element);
  PickRoutine (*picks)(Element, bool);
  Multipliers<float> floats;
  Multipliers<double> doubles;
};

// Those of the instruction set that ATen uses.
const Routines& routines();

}  // namespace anf::kernels::cpu
