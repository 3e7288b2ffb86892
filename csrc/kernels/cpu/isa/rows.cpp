// Softmax, log-softmax, layer norm and their backwards, one row at a time.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cpu/isa/functions.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

// A position in a row: a whole vector, or the fewer lanes that end the row.
template <class T, bool whole>
struct Place {
  int64_t column, lanes;

  Vector<T> read(const T* row) const {
    return whole ? load(row + column) : load_first(row + column, lanes);
  }
  void write(T* row, Vector<T> x) const {
    whole ? store(row + column, x) : store_first(row + column, x, lanes);
  }
  // x, with `filler` in the lanes past the end of the row.
  [[nodiscard]] Vector<T> pad(Vector<T> x, T filler) const {
    if constexpr (whole) return x;
    return first_lanes<T>(lanes) ? x : splat(filler);
  }
};

template <class T, class F>
void for_each_place(int64_t begin, int64_t end, F f) {
  int64_t j = begin;
  for (; j + kLanes<T> <= end; j += kLanes<T>) f(Place<T, true>{j, kLanes<T>});
  if (j < end) f(Place<T, false>{j, end - j});
}

// Combines term(place) over [begin, end), four at a time to hide the latency of `combine`.
template <class T, class Term, class Combine>
Vector<T> combine_places(int64_t begin, int64_t end, T identity, Term term, Combine combine) {
  Vector<T> all = splat(identity);
  int64_t j = begin;
  for (; j + 4 * kLanes<T> <= end; j += 4 * kLanes<T>) {
    Vector<T> x[4];
    unroll<4>([&](int u) { x[u] = term(Place<T, true>{j + u * kLanes<T>, kLanes<T>}); });
    all = combine(all, combine(combine(x[0], x[1]), combine(x[2], x[3])));
  }
  for_each_place<T>(j, end, [&](auto at) { all = combine(all, at.pad(term(at), identity)); });
  return all;
}

template <class T, class Term>
T sum_row(int64_t columns, Term term) {
  constexpr int64_t kBlock = 128 * kLanes<T>;
  double sum = 0;
  for (int64_t j = 0; j < columns; j += kBlock) {
    sum += sum_lanes(combine_places(j, std::min(j + kBlock, columns), T{0}, term,
                                    [](auto a, auto b) { return a + b; }));
  }
  return static_cast<T>(sum);
}

// It may miss a NaN, which then reaches the whole row through the sum of exponentials.
template <class T>
T row_maximum(const T* x, int64_t columns) {
  const Vector<T> lanes = combine_places(
      0, columns, -std::numeric_limits<T>::infinity(), [&](auto at) { return at.read(x); },
      [](auto a, auto b) { return at_least(a, b); });
  return reduce_lanes(lanes, [](auto a, auto b) { return a > b ? a : b; });
}

// Rows are taken a few at a time, pass by pass: one short row alone is all latency.
constexpr int64_t kRowsAtOnce = 8;

template <class T>
class RowBlock {
 public:
  RowBlock(const Rows& rows, void* const* pointers, int64_t first, int64_t count)
      : pointers_(pointers),
        first_(first),
        count_(count),
        columns_(rows.columns),
        epsilon_(static_cast<T>(rows.epsilon)) {}

  void softmax() const {
    T top[kRowsAtOnce];
    T scale[kRowsAtOnce];
    each_row([&](int64_t r) { top[r] = row_maximum(row(0, r), columns_); });
    each_row([&](int64_t r) {
      scale[r] = 1 / sum([x = row(0, r), y = row(1, r), shift = top[r]](auto at) {
                   const V e = exp(at.pad(at.read(x) - shift, 0));
                   at.write(y, e);
                   return e;
                 });
    });
    each_row([&](int64_t r) {
      fill(row(1, r), [y = row(1, r), s = scale[r]](auto at) { return at.read(y) * s; });
    });
  }

  void log_softmax() const {
    T top[kRowsAtOnce];
    T total[std::max(kRowsAtOnce, kLanes<T>)];
    each_row([&](int64_t r) { top[r] = row_maximum(row(0, r), columns_); });
    each_row([&](int64_t r) {
      total[r] = sum(
          [x = row(0, r), shift = top[r]](auto at) { return exp(at.pad(at.read(x) - shift, 0)); });
    });
    for_each_place<T>(0, count_, [&](auto at) { at.write(total, log(at.read(total))); });
    each_row([&](int64_t r) {
      // Two subtractions, since a large maximum would swallow the logarithm.
      fill(row(1, r), [x = row(0, r), shift = top[r], log_total = total[r]](auto at) {
        return at.read(x) - shift - log_total;
      });
    });
  }

  void softmax_backward() const {
    T total[kRowsAtOnce];
    each_row([&](int64_t r) {
      total[r] = sum([dy = row(0, r), y = row(1, r)](auto at) { return at.read(dy) * at.read(y); });
    });
    each_row([&](int64_t r) {
      fill(row(2, r), [dy = row(0, r), y = row(1, r), t = total[r]](auto at) {
        return (at.read(dy) - t) * at.read(y);
      });
    });
  }

  void log_softmax_backward() const {
    T total[kRowsAtOnce];
    each_row([&](int64_t r) { total[r] = sum([dy = row(0, r)](auto at) { return at.read(dy); }); });
    each_row([&](int64_t r) {
      fill(row(2, r), [dy = row(0, r), y = row(1, r), t = total[r]](auto at) {
        return at.read(dy) - exp(at.read(y)) * t;
      });
    });
  }

  void layer_norm() const {
    T* mean = whole(4) + first_;
    T* rstd = whole(5) + first_;
    const auto n = static_cast<T>(columns_);
    each_row(
        [&](int64_t r) { mean[r] = sum([x = row(0, r)](auto at) { return at.read(x); }) / n; });
    // The deviations' own mean is the rounding error of the first pass.
    each_row([&](int64_t r) {
      mean[r] += sum([x = row(0, r), m = mean[r]](auto at) { return at.read(x) - m; }) / n;
    });
    each_row([&](int64_t r) {
      const T squares = sum([x = row(0, r), m = mean[r]](auto at) {
        const V centred = at.read(x) - m;
        return centred * centred;
      });
      rstd[r] = 1 / std::sqrt(squares / n + epsilon_);
    });
    each_row([&](int64_t r) {
      fill(row(3, r),
           [x = row(0, r), weight = whole(1), bias = whole(2), m = mean[r], s = rstd[r]](auto at) {
             const V y = weigh(at, (at.read(x) - m) * s, weight);
             return bias == nullptr ? y : y + at.read(bias);
           });
    });
  }

  // With z = (x - mean) rstd and g = dy weight: dx = rstd (g - mean(g) - z mean(g z)).
  void layer_norm_backward() const {
    const T* mean = whole(2) + first_;
    const T* rstd = whole(3) + first_;
    const auto normalised = [&](int64_t r) {
      return [x = row(1, r), m = mean[r], s = rstd[r]](auto at) { return (at.read(x) - m) * s; };
    };
    const auto weighted = [&](int64_t r) {
      return
          [dy = row(0, r), weight = whole(4)](auto at) { return weigh(at, at.read(dy), weight); };
    };
    T mean_g[kRowsAtOnce];
    T mean_gz[kRowsAtOnce];
    const auto n = static_cast<T>(columns_);
    each_row([&](int64_t r) {
      V lanes_g{};
      const T sum_gz = sum([&lanes_g, dy = row(0, r), z = normalised(r), weight = whole(4),
                            dweight = whole(6), dbias = whole(7)](auto at) {
        const V d = at.read(dy);
        const V dz = d * z(at);
        if (dweight != nullptr) at.write(dweight, at.read(dweight) + dz);
        if (dbias != nullptr) at.write(dbias, at.read(dbias) + d);
        lanes_g += weigh(at, d, weight);
        return weigh(at, dz, weight);
      });
      mean_g[r] = sum_lanes(lanes_g) / n;
      mean_gz[r] = sum_gz / n;
    });
    if (whole(5) == nullptr) return;
    each_row([&](int64_t r) {
      fill(row(5, r), [g = weighted(r), z = normalised(r), a = mean_g[r], b = mean_gz[r],
                       s = rstd[r]](auto at) { return (g(at) - a - z(at) * b) * s; });
    });
  }

 private:
  using V = Vector<T>;

  template <class At>
  static V weigh(At at, V x, const T* weight) {
    return weight == nullptr ? x : x * at.read(weight);
  }

  [[nodiscard]] T* whole(int pointer) const { return static_cast<T*>(pointers_[pointer]); }
  [[nodiscard]] T* row(int pointer, int64_t r) const {
    return whole(pointer) + (first_ + r) * columns_;
  }

  template <class F>
  void each_row(F f) const {
#pragma GCC unroll 1
    for (int64_t r = 0; r < count_; ++r) f(r);
  }

  template <class Term>
  [[nodiscard]] T sum(Term term) const {
    return sum_row<T>(columns_, term);
  }

  template <class Term>
  void fill(T* out, Term term) const {
    for_each_place<T>(0, columns_, [&](auto at) { at.write(out, term(at)); });
  }

  void* const* pointers_;
  int64_t first_, count_, columns_;
  T epsilon_;
};

template <class T, void (RowBlock<T>::*function)() const>
[[gnu::flatten]] void run_rows(const Rows& rows, void* const* pointers, int64_t begin,
                               int64_t end) {
  constexpr int64_t kCachedElements = 8192 / sizeof(T);
  const int64_t step = std::clamp<int64_t>(kCachedElements / rows.columns, 1, kRowsAtOnce);
  for (int64_t first = begin; first < end; first += step) {
    (RowBlock<T>(rows, pointers, first, std::min(step, end - first)).*function)();
  }
}

template <class T>
RowRoutine row_routine_for(RowMath math) {
  switch (math) {
    case RowMath::Softmax:
      return run_rows<T, &RowBlock<T>::softmax>;
    case RowMath::LogSoftmax:
      return run_rows<T, &RowBlock<T>::log_softmax>;
    case RowMath::SoftmaxBackward:
      return run_rows<T, &RowBlock<T>::softmax_backward>;
    case RowMath::LogSoftmaxBackward:
      return run_rows<T, &RowBlock<T>::log_softmax_backward>;
    case RowMath::LayerNorm:
      return run_rows<T, &RowBlock<T>::layer_norm>;
    case RowMath::LayerNormBackward:
      return run_rows<T, &RowBlock<T>::layer_norm_backward>;
  }
  return nullptr;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
RowRoutine row_routine(Element element, RowMath math) {
  return element == Element::F32 ? CPU_CAPABILITY::row_routine_for<float>(math)
                                 : CPU_CAPABILITY::row_routine_for<double>(math);
}

template RowRoutine row_routine<CPU_CAPABILITY::kIsa>(Element, RowMath);

}  // namespace anf::kernels::cpu
