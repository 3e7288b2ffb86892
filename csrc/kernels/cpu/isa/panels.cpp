// A matrix product in blocks that stay in registers. A panel, a few vectors wide, of the right
// operand stays in the L1 cache while rows of the left operand pass over it.
#include <algorithm>
#include <array>
#include <bit>

#include "kernels/cpu/isa/shuffles.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

constexpr int kMostRows = 6, kMostVectors = 8;
constexpr int64_t kPanelBytes = kRegisters * int64_t{1024};
constexpr int64_t kLeftBytes = int64_t{256} * 1024;  // Of the left operand, kept in the L2 cache

// The sums, a row of the panel and one element of the left operand must all fit in registers.
constexpr int widest_block(int64_t rows) {
  if (rows == 1) return kMostVectors;
  return static_cast<int>(std::bit_floor(static_cast<unsigned>((kRegisters - 1) / (rows + 1))));
}

// The panel is `vectors` wide, and the block's n reaches into the last of them.
template <class T, int rows, int vectors>
void multiply_block(const Multiplication<T>& block) {
  Vector<T> sums[rows][vectors];
  const auto each_sum = [&](auto f) {
    unroll<rows>([&](int r) { unroll<vectors>([&](int v) { f(sums[r][v], r, v); }); });
  };
  each_sum([](Vector<T>& sum, int, int) { sum = Vector<T>{}; });
  const T* left = block.left.data;
  const T* right = block.right.data;
  for (int64_t p = block.k; p > 0; --p, left += block.left.column, right += block.right.row) {
    Vector<T> b[vectors];
    unroll<vectors>([&](int v) { b[v] = load(right + v * kLanes<T>); });
    unroll<rows>([&](int r) {
      const Vector<T> a = splat(left[r * block.left.row]);
      unroll<vectors>([&](int v) { sums[r][v] = multiply_add(a, b[v], sums[r][v]); });
    });
  }

  const int64_t rest = block.n % kLanes<T>;
  const Matrix<const T> addend = block.addend;
  const Matrix<T> out = block.out;
  if (addend.data != nullptr && addend.column == 0) {
    each_sum([&](Vector<T>& sum, int r, int) { sum += addend.data[r * addend.row]; });
  } else if (addend.data != nullptr) {
    each_sum([&](Vector<T>& sum, int r, int v) {
      const T* from = addend.data + r * addend.row + v * kLanes<T>;
      sum += v == vectors - 1 && rest != 0 ? load_first(from, rest) : load(from);
    });
  }
  each_sum([&](Vector<T>& sum, int r, int v) {
    T* to = out.data + r * out.row + v * kLanes<T>;
    v == vectors - 1 && rest != 0 ? store_first(to, sum, rest) : store(to, sum);
  });
}

template <int vectors, class T>
void prefetch_row(const T* row) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  for (int64_t j = 0; j < vectors * kLanes<T>; j += kLine) __builtin_prefetch(row + j, 0, 2);
  __builtin_prefetch(row + vectors * kLanes<T> - 1, 0, 2);
}

// Runs m / rows blocks, whose left operands are `left_step` elements apart. Meanwhile it prefetches
// the k rows of `next`, unless that is null.
template <class T, int rows, int vectors>
[[gnu::flatten]] void multiply_blocks(const Multiplication<T>& work, int64_t left_step,
                                      Matrix<const T> next) {
  Multiplication<T> block = work;
  const int64_t lines = next.data == nullptr ? 0 : divide_up(work.k * rows, work.m);
  int64_t line = 0;
  for (int64_t i = 0; i < work.m; i += rows, block.left.data += left_step) {
    block.addend = work.addend.from(i, 0);
    block.out.data = work.out.data + i * work.out.row;
    if (next.data != nullptr) {
      unroll<rows>([&](int r) { prefetch_row<vectors>(block.out.data + r * block.out.row); });
      for (const int64_t end = std::min(work.k, line + lines); line < end; ++line) {
        prefetch_row<vectors>(next.data + line * next.row);
      }
    }
    multiply_block<T, rows, vectors>(block);
  }
}

template <class T>
using Blocks = void (*)(const Multiplication<T>&, int64_t, Matrix<const T>);

template <class T, int rows, int vectors>
constexpr Blocks<T> blocks_if_they_fit() {
  if constexpr (vectors <= widest_block(rows)) return multiply_blocks<T, rows, vectors>;
  return nullptr;
}

template <class T, int rows>
constexpr std::array<Blocks<T>, 4> kBlocksOfRows = {
    blocks_if_they_fit<T, rows, 1>(), blocks_if_they_fit<T, rows, 2>(),
    blocks_if_they_fit<T, rows, 4>(), blocks_if_they_fit<T, rows, 8>()};

// By rows - 1 and log2(vectors).
template <class T>
constexpr std::array<std::array<Blocks<T>, 4>, kMostRows> kBlocks = {
    kBlocksOfRows<T, 1>, kBlocksOfRows<T, 2>, kBlocksOfRows<T, 3>,
    kBlocksOfRows<T, 4>, kBlocksOfRows<T, 5>, kBlocksOfRows<T, 6>};

// A block of one or two rows has too few sums to keep the multipliers busy, so none is left over.
int64_t next_rows(int64_t remaining) {
  if (remaining <= kMostRows) return remaining;
  return remaining < kMostRows + 4 ? (remaining + 1) / 2 : kMostRows;
}

// Copies k x n elements into rows of `width`, padded with zeros.
template <class T>
[[gnu::flatten]] void pack_panel(T* panel, int64_t width, Matrix<const T> from, int64_t k,
                                 int64_t n) {
  for (int64_t j = 0; j < n; j += kLanes<T>) {
    const int64_t lanes = std::min(kLanes<T>, n - j);
    const T* source = from.data + j * from.column;
    int64_t p = 0;
    if (from.column == 1) {
      for (; p < k; ++p) store(panel + p * width + j, load_first(source + p * from.row, lanes));
    }
    for (; from.row == 1 && p + kLanes<T> <= k; p += kLanes<T>) {
      Vector<T> square[kLanes<T>];
      unroll<kLanes<T>>(
          [&](int c) { square[c] = c < lanes ? load(source + c * from.column + p) : Vector<T>{}; });
      transpose<T>(square);
      unroll<kLanes<T>>([&](int r) { store(panel + (p + r) * width + j, square[r]); });
    }
    for (; p < k; ++p) {
      T* to = panel + p * width + j;
      store(to, Vector<T>{});
      for (int64_t c = 0; c < lanes; ++c) to[c] = source[p * from.row + c * from.column];
    }
  }
}

// Copies each block of rows, column by column, to `packed + i * k` where i is its first row.
template <class T>
void pack_left(T* packed, Matrix<const T> from, int64_t m, int64_t k) {
  constexpr int64_t kStrip = 8;  // Columns whose cache lines are read to the end together
  for (int64_t first = 0; first < k; first += kStrip) {
    const int64_t last = std::min(first + kStrip, k);
    for (int64_t i = 0, rows = 0; i < m; i += rows) {
      rows = next_rows(m - i);
      for (int64_t p = first; p < last; ++p) {
        T* to = packed + i * k + p * rows;
        const T* source = from.data + i * from.row + p * from.column;
        if (rows == kMostRows && from.row == 1) {
          std::memcpy(to, source, kMostRows * sizeof(T));
        } else {
          for (int64_t r = 0; r < rows; ++r) to[r] = source[r * from.row];
        }
      }
    }
  }
}

// Work whose left operand fits the L2 cache, and whose panels fit kPanelBytes.
template <class T>
void multiply_cached(const Multiplication<T>& work, int widest) {
  constexpr auto kBytes = static_cast<int64_t>(sizeof(T));
  alignas(kCacheLine) T panel[kPanelBytes / kBytes];
  // Far-apart lines evict each other, so operands that are used many times are packed.
  const bool packs_right = work.m > 4 * kMostRows && work.k * work.right.row * kBytes > kPanelBytes;
  T* packed_left = nullptr;
  if (work.n > 2 * kLanes<T> * widest && work.k * work.left.column * kBytes > kPanelBytes) {
    packed_left = reinterpret_cast<T*>(workspace(work.m * work.k * kBytes));
    pack_left(packed_left, work.left, work.m, work.k);
  }

  Multiplication<T> block = work;
  for (int64_t j = 0; j < work.n; j += block.n) {
    const auto vectors = std::bit_floor(
        static_cast<unsigned>(std::min<int64_t>(widest, divide_up(work.n - j, kLanes<T>))));
    const int64_t width = vectors * kLanes<T>;
    block.n = std::min(width, work.n - j);
    block.right = work.right.from(0, j);
    if (packs_right || block.n < width || work.right.column != 1) {
      pack_panel(panel, width, block.right, work.k, block.n);
      block.right = {panel, width, 1};
    }
    const bool has_next = packs_right && work.right.column == 1 && j + 2 * width <= work.n;
    const Matrix<const T> next = has_next ? work.right.from(0, j + width) : Matrix<const T>{};
    for (int64_t i = 0; i < work.m; i += block.m) {
      const int64_t rows = next_rows(work.m - i);
      block.m = work.m - i < kMostRows + 4 ? rows : (work.m - i - 4) / kMostRows * kMostRows;
      block.left = packed_left == nullptr ? work.left.from(i, 0)
                                          : Matrix<const T>{packed_left + i * work.k, 1, rows};
      block.addend = work.addend.from(i, j);
      block.out = work.out.from(i, j);
      const int64_t left_step = rows * (packed_left == nullptr ? work.left.row : work.k);
      kBlocks<T>[rows - 1][std::countr_zero(vectors)](block, left_step,
                                                      i == 0 ? next : Matrix<const T>{});
    }
  }
}

// The size of equal parts, none larger than `most`.
int64_t even_part(int64_t size, int64_t most) {
  return size <= most ? size : divide_up(size, divide_up(size, most));
}

template <class T>
void multiply_all(const Multiplication<T>& work) {
  static constexpr int kWidest[] = {widest_block(1), widest_block(2), widest_block(3),
                                    widest_block(4), widest_block(5), widest_block(6)};
  const int widest = kWidest[std::min<int64_t>(work.m, kMostRows) - 1];
  // A large right operand that is used once is read as a few streams, which the hardware
  // prefetches.
  const bool streams = work.m <= 2 && work.right.column == 1 && work.n * sizeof(T) >= 2048;
  const int64_t most_depth =
      streams ? 8 : kPanelBytes / kVectorBytes >> std::countr_zero(static_cast<unsigned>(widest));
  constexpr int64_t kLeftElements = kLeftBytes / sizeof(T);
  // One block, as a vector times a small matrix is, needs no planning.
  const auto vectors = static_cast<unsigned>(work.n / kLanes<T>);
  if (work.m <= kMostRows && work.k <= most_depth && work.right.column == 1 &&
      work.n % kLanes<T> == 0 && work.n <= widest * kLanes<T> && std::has_single_bit(vectors)) {
    kBlocks<T>[work.m - 1][std::countr_zero(vectors)](work, 0, {});
    return;
  }
  if (work.k <= most_depth && work.m * work.k <= kLeftElements) {
    multiply_cached(work, widest);
    return;
  }
  const int64_t depth =
      std::min({work.k, most_depth, round_up(even_part(work.k, most_depth), kLanes<T>)});
  const int64_t height = even_part(work.m, kLeftElements / depth);
  for (int64_t i = 0; i < work.m; i += height) {
    const Matrix<T> out = work.out.from(i, 0);
    Matrix<const T> addend = work.addend.from(i, 0);
    for (int64_t p = 0; p < work.k; p += depth) {
      multiply_cached<T>({std::min(height, work.m - i), work.n, std::min(depth, work.k - p),
                          work.left.from(i, p), work.right.from(p, 0), addend, out},
                         widest);
      addend = {out.data, out.row, 1};
    }
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa, class T>
void multiply_by_panels(const Multiplication<T>& work) {
  CPU_CAPABILITY::multiply_all(work);
}

template void multiply_by_panels<CPU_CAPABILITY::kIsa>(const Multiplication<float>&);
template void multiply_by_panels<CPU_CAPABILITY::kIsa>(const Multiplication<double>&);

}  // namespace anf::kernels::cpu
