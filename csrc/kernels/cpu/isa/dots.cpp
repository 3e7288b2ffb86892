// A matrix product as dot products, for operands that are both dense along k.
#include <algorithm>

#include "kernels/cpu/isa/shuffles.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

// The results at rows [i, i + rows) and columns [j, j + columns), as far as those exist.
template <class T, int rows, int columns>
[[gnu::flatten]] void dot_block(const Multiplication<T>& work, int64_t i, int64_t j) {
  const int64_t width = std::min<int64_t>(columns, work.n - j);
  const T* left[rows];
  const T* right[columns];
  unroll<rows>([&](int r) { left[r] = work.left.data + (i + r) * work.left.row; });
  unroll<columns>([&](int c) {
    right[c] = work.right.data + (j + std::min<int64_t>(c, width - 1)) * work.right.column;
  });

  Vector<T> sums[rows][columns];
  unroll<rows>([&](int r) { unroll<columns>([&](int c) { sums[r][c] = Vector<T>{}; }); });
  const auto add_products = [&](auto read) {
    Vector<T> a[rows];
    unroll<rows>([&](int r) { a[r] = read(left[r]); });
    unroll<columns>([&](int c) {
      const Vector<T> b = read(right[c]);
      unroll<rows>([&](int r) { sums[r][c] = multiply_add(a[r], b, sums[r][c]); });
    });
  };
  int64_t p = 0;
  for (; p + kLanes<T> <= work.k; p += kLanes<T>) {
    add_products([&](const T* line) { return load(line + p); });
  }
  if (p < work.k) add_products([&](const T* line) { return load_first(line + p, work.k - p); });

  unroll<rows>([&](int r) {
    Vector<T> result = sum_each<T, columns>(sums[r]);
    T* out = work.out.data + (i + r) * work.out.row + j;
    const Matrix<const T> addend = work.addend.from(i + r, j);
    if (addend.data != nullptr && addend.column == 1) result += load_first(addend.data, width);
    if (addend.data != nullptr && addend.column == 0) result += *addend.data;
    width == kLanes<T> ? store(out, result) : store_first(out, result, width);
  });
}

template <class T>
void dot_all(const Multiplication<T>& work) {
  constexpr int kWide = std::min<int>(8, kLanes<T>);
  constexpr int kNarrow = std::min<int>(4, kLanes<T>);
  if (work.m == 1 && work.n > kNarrow) {
    for (int64_t j = 0; j < work.n; j += kWide) dot_block<T, 1, kWide>(work, 0, j);
    return;
  }
  for (int64_t j = 0; j < work.n; j += kNarrow) {
    int64_t i = 0;
    for (; i + 3 <= work.m && i + 4 != work.m; i += 3) dot_block<T, 3, kNarrow>(work, i, j);
    for (; i + 2 <= work.m; i += 2) dot_block<T, 2, kNarrow>(work, i, j);
    if (i < work.m) dot_block<T, 1, kNarrow>(work, i, j);
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa, class T>
void multiply_by_dots(const Multiplication<T>& work) {
  // Long sums are cut into parts, which limits their rounding error.
  constexpr int64_t kDepth = 256 * CPU_CAPABILITY::kLanes<T>;
  if (work.k <= kDepth) return CPU_CAPABILITY::dot_all(work);
  Multiplication<T> part = work;
  for (int64_t p = 0; p < work.k; p += kDepth) {
    part.k = std::min(kDepth, work.k - p);
    part.left = work.left.from(0, p);
    part.right = work.right.from(p, 0);
    CPU_CAPABILITY::dot_all(part);
    part.addend = {work.out.data, work.out.row, 1};
  }
}

template void multiply_by_dots<CPU_CAPABILITY::kIsa>(const Multiplication<float>&);
template void multiply_by_dots<CPU_CAPABILITY::kIsa>(const Multiplication<double>&);

}  // namespace anf::kernels::cpu
