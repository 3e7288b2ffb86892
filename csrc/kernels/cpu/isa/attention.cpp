// Attention for one head, a block of queries at a time, so that their scores stay in the cache.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cpu/isa/functions.h"
#include "kernels/cpu/isa/shuffles.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

template <class T>
class Head {
 public:
  Head(const Attention& work, void* const* pointers, char* scratch)
      : work_(work),
        pointers_(pointers),
        padded_(round_up(work.keys, kLanes<T>)),
        scale_(static_cast<T>(work.scale)),
        free_(reinterpret_cast<T*>(scratch)) {}

  void forward() {
    enum : uint8_t { kQuery, kKey, kValue, kOut, kLogSum };
    const Matrix<const T> keys = in_columns(read(kKey));
    const Matrix<T> p = take(kAttentionRows);
    each_block([&](int64_t first, int64_t rows, int64_t seen) {
      multiply({rows, round_up(seen, kLanes<T>), work_.width, read(kQuery, first), keys, {}, p});
      T tops[kAttentionRows];
      T totals[kAttentionRows];
      for (int64_t i = 0; i < rows; ++i) tops[i] = largest(p.from(i, 0).data, first + i, seen);
      for (int64_t i = 0; i < rows; ++i) {
        totals[i] = exponentiate(p.from(i, 0).data, first + i, seen, tops[i]);
      }
      const Matrix<T> out = write(kOut, first);
      multiply({rows, work_.width, seen, reading(p), read(kValue), {}, out});
      for (int64_t i = 0; i < rows; ++i) {
        // As in ATen, a row whose scores are all minus infinity gives zeros.
        const T total = totals[i] == 0 ? 1 : totals[i];
        *write(kLogSum, first + i).data = tops[i] + std::log(total);
        T* row = out.from(i, 0).data;
        for (int64_t j = 0; j < work_.width; ++j) row[j] *= 1 / total;
      }
    });
  }

  // With p the weights: dscores = p (dout value^T - sum(dout out)).
  void backward() {
    enum : uint8_t { kDout, kQuery, kKey, kValue, kOut, kLogSum, kDquery, kDkey, kDvalue };
    const Matrix<const T> keys = in_columns(read(kKey));
    const Matrix<const T> values = in_columns(read(kValue));
    const Matrix<T> p = take(kAttentionRows);
    const Matrix<T> dscores = take(kAttentionRows);
    const int64_t width = work_.width;
    for (int64_t j = 0; j < work_.keys; ++j) {
      for (const int sum : {kDkey, kDvalue}) std::fill_n(write(sum, j).data, width, 0);
    }
    each_block([&](int64_t first, int64_t rows, int64_t seen) {
      const int64_t columns = round_up(seen, kLanes<T>);
      multiply({rows, columns, width, read(kQuery, first), keys, {}, p});
      multiply({rows, columns, width, read(kDout, first), values, {}, dscores});
      for (int64_t i = 0; i < rows; ++i) {
        const T mean = dot(read(kDout, first + i).data, read(kOut, first + i).data);
        T* weights = p.from(i, 0).data;
        T* slopes = dscores.from(i, 0).data;
        exponentiate(weights, first + i, seen, *read(kLogSum, first + i).data);
        for (int64_t j = 0; j < columns; j += kLanes<T>) {
          store(slopes + j, load(weights + j) * (load(slopes + j) - mean) * scale_);
        }
      }
      multiply({rows, width, seen, reading(dscores), read(kKey), {}, write(kDquery, first)});
      multiply({seen, width, rows, reading(dscores).transposed(), read(kQuery, first), read(kDkey),
                write(kDkey)});
      multiply({seen, width, rows, reading(p).transposed(), read(kDout, first), read(kDvalue),
                write(kDvalue)});
    });
  }

 private:
  using V = Vector<T>;
  static constexpr T kHidden = -std::numeric_limits<T>::infinity();

  static void multiply(const Multiplication<T>& work) { multiply_by_panels<kIsa, T>(work); }
  static Matrix<const T> reading(Matrix<T> x) { return {x.data, x.row, x.column}; }

  Matrix<T> write(int pointer, int64_t row = 0) const {
    return Matrix<T>{static_cast<T*>(pointers_[pointer]), work_.strides[pointer][2], 1}.from(row,
                                                                                             0);
  }
  Matrix<const T> read(int pointer, int64_t row = 0) const { return reading(write(pointer, row)); }

  // Scratch rows, with one column for each key.
  Matrix<T> take(int64_t rows) {
    return {std::exchange(free_, free_ + rows * padded_), padded_, 1};
  }

  // The transpose, padded with zeros.
  Matrix<const T> in_columns(Matrix<const T> from) {
    const Matrix<T> to = take(round_up(work_.width, kLanes<T>));
    for (int64_t j = 0; j < padded_; j += kLanes<T>) {
      for (int64_t d = 0; d < work_.width; d += kLanes<T>) {
        const int64_t lanes = std::min(kLanes<T>, work_.width - d);
        V square[kLanes<T>];
        unroll<kLanes<T>>([&](int r) {
          square[r] = j + r < work_.keys ? load_first(from.from(j + r, d).data, lanes) : V{};
        });
        transpose<T>(square);
        unroll<kLanes<T>>([&](int r) { store(to.from(d + r, j).data, square[r]); });
      }
    }
    return reading(to);
  }

  // Calls f(first query, count of queries, count of keys that any of them sees).
  template <class F>
  void each_block(F f) const {
    for (int64_t first = 0; first < work_.queries; first += kAttentionRows) {
      const int64_t rows = std::min(kAttentionRows, work_.queries - first);
      f(first, rows, visible(first + rows - 1, work_.keys));
    }
  }

  int64_t visible(int64_t query, int64_t keys) const {
    return work_.is_causal ? std::min(query + 1, keys) : keys;
  }

  V scaled(const T* scores, int64_t j, int64_t count) const {
    const V x = load(scores + j) * scale_;
    return j + kLanes<T> <= count ? x : first_lanes<T>(count - j) ? x : splat(kHidden);
  }

  // It may miss a NaN, which then reaches the whole row through the sum of exponentials.
  T largest(const T* scores, int64_t query, int64_t seen) const {
    const int64_t count = visible(query, seen);
    V top = splat(kHidden);
    for (int64_t j = 0; j < count; j += kLanes<T>) top = at_least(top, scaled(scores, j, count));
    const T found = reduce_lanes(top, [](auto a, auto b) { return a > b ? a : b; });
    return found == kHidden ? 0 : found;
  }

  // Turns scores into exp(scale * score - shift), or zero where hidden. Returns their sum.
  T exponentiate(T* scores, int64_t query, int64_t seen, T shift) const {
    const int64_t count = visible(query, seen);
    V total{};
    int64_t j = 0;
    for (; j < count; j += kLanes<T>) {
      const V e = exp(scaled(scores, j, count) - shift);
      store(scores + j, e);
      total += e;
    }
    for (; j < seen; j += kLanes<T>) store(scores + j, V{});
    return sum_lanes(total);
  }

  T dot(const T* a, const T* b) const {
    V sum{};
    for (int64_t j = 0; j < work_.width; j += kLanes<T>) {
      const int64_t lanes = std::min(kLanes<T>, work_.width - j);
      sum = multiply_add(load_first(a + j, lanes), load_first(b + j, lanes), sum);
    }
    return sum_lanes(sum);
  }

  const Attention& work_;
  void* const* pointers_;
  int64_t padded_;
  T scale_;
  T* free_;
};

template <class T>
void attend(const Attention& work, void* const* pointers, char* scratch) {
  Head<T> head(work, pointers, scratch);
  work.is_backward ? head.backward() : head.forward();
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
AttentionRoutine attention_routine(Element element) {
  return element == Element::F32 ? CPU_CAPABILITY::attend<float> : CPU_CAPABILITY::attend<double>;
}

template AttentionRoutine attention_routine<CPU_CAPABILITY::kIsa>(Element);

}  // namespace anf::kernels::cpu
