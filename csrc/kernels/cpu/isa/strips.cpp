// A matrix product of depth 1 to 4, whose time is all in storing. The right operand stays in
// registers while rows of results stream out.
#include <algorithm>

#include "kernels/cpu/isa/simd.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

template <class T, int depth, int vectors>
[[gnu::flatten]] void multiply_strip(const Multiplication<T>& work, int64_t j) {
  Vector<T> right[depth][vectors];
  unroll<depth>([&](int p) {
    unroll<vectors>([&](int v) { right[p][v] = load(work.right.from(p, j).data + v * kLanes<T>); });
  });
  const auto [left_start, left_row, left_column] = work.left;
  const int64_t addend_row = work.addend.row;
  const int64_t out_row = work.out.row;
  const T* left = left_start;
  const T* addend = work.addend.from(0, j).data;
  T* out = work.out.data + j;
  for (int64_t i = work.m; i > 0; --i, left += left_row, out += out_row) {
    Vector<T> sums[vectors] = {};
    unroll<depth>([&, step = left_column](int p) {
      const Vector<T> factor = splat(left[p * step]);
      unroll<vectors>([&](int v) { sums[v] = multiply_add(factor, right[p][v], sums[v]); });
    });
    if (addend != nullptr) {
      unroll<vectors>([&](int v) { sums[v] += load(addend + v * kLanes<T>); });
      addend += addend_row;
    }
    unroll<vectors>([&](int v) { store(out + v * kLanes<T>, sums[v]); });
  }
}

template <class T, int depth>
void multiply_strips(const Multiplication<T>& work) {
  int64_t j = 0;
  for (; j + 2 * kLanes<T> <= work.n; j += 2 * kLanes<T>) multiply_strip<T, depth, 2>(work, j);
  if (j < work.n) multiply_strip<T, depth, 1>(work, j);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa, class T>
void multiply_by_strips(const Multiplication<T>& work) {
  using CPU_CAPABILITY::multiply_strips;
  constexpr Multiply<T> kByDepth[kMostStripDepth] = {multiply_strips<T, 1>, multiply_strips<T, 2>,
                                                     multiply_strips<T, 3>, multiply_strips<T, 4>};
  kByDepth[work.k - 1](work);
}

template void multiply_by_strips<CPU_CAPABILITY::kIsa>(const Multiplication<float>&);
template void multiply_by_strips<CPU_CAPABILITY::kIsa>(const Multiplication<double>&);

}  // namespace anf::kernels::cpu
