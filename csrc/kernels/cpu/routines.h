// The border between planning, which is built once, and isa/, which is built for each instruction
// set. Only function pointers cross it.
#pragma once

#include <cstdint>

#include "kernels/cpu/instruction.h"
#include "kernels/region.h"

namespace anf::kernels::cpu {

enum class Isa : uint8_t { Default, Avx2, Avx512 };

constexpr int64_t vector_bytes(Isa isa) { return 16U << static_cast<unsigned>(isa); }

constexpr int64_t element_bytes(Element element) {
  if (element == Element::Bool) return 1;
  return element == Element::F32 ? 4 : 8;
}

// Bit i is set if operand i is uniform: one vector of equal lanes stands for the whole tile.
using UniformMask = unsigned;

// second(first(a, b), c), or second(c, first(a, b)) if swapped. Both are Add, Sub or Mul.
struct Pair {
  Math first = Math::Add, second = Math::Add;
  bool swapped = false;
};

enum class Move : uint8_t {
  Splat,       // One stored element -> a uniform vector
  Gather,      // Stored elements -> a tile, which may be overrun by less than a vector
  Permute,     // The same, for elements that need no conversion and lie in windows
  Scatter,     // A tile -> stored elements
  Store,       // The same, for dense elements that need no conversion or scale
  Fold,        // A tile -> its sums, which may be overrun by less than a vector
  Accumulate,  // A tile is added to doubles
  Prefetch,    // `count` bytes -> the cache
};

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

// Indices of rows of `width` elements, all in range.
struct Picks {
  const int64_t* indices = nullptr;
  int64_t count = 0, width = 0;
};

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
Routine step_routine(Element compute, Math math, UniformMask uniform);
template <Isa>
Routine library_routine(Element compute, Math math, UniformMask uniform);
template <Isa>
Routine pair_routine(Element compute, Pair pair, UniformMask uniform);
template <Isa>
Routine move_routine(Element compute, Move move, Element stored);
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
  Routine (*step)(Element, Math, UniformMask);
  Routine (*pair)(Element, Pair, UniformMask);
  Routine (*move)(Element, Move, Element);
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
