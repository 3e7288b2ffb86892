// The routines that carry tiles from and to operands, and that sum them.
#include <algorithm>
#include <span>

#include "kernels/cpu/instruction.h"
#include "kernels/cpu/isa/shuffles.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

// A Bool is stored as a byte, and any byte but 0 is true.
template <class To, class From>
To convert(From x) {
  if constexpr (sizeof(To) == 1 || sizeof(From) == 1) return x != 0 ? 1 : 0;
  return static_cast<To>(x);
}

template <class T, class Stored>
void splat_element(const Instruction& instruction, char* const* bases) {
  store(locate<T>(instruction.out, bases),
        splat(convert<T>(*locate<Stored>(instruction.in[0], bases))));
}

// For at least a vector of runs, each at least a vector long. The last squares overlap.
template <class T>
[[gnu::flatten]] void gather_transposed(T* out, const T* in, const Layout& layout) {
  const int64_t runs = std::ssize(layout.starts);
  const int64_t length = layout.length;
  const int64_t stride = layout.stride;
  for (int64_t next_j = 0; next_j < length; next_j += kLanes<T>) {
    for (int64_t next_i = 0; next_i < runs; next_i += kLanes<T>) {
      const int64_t i = std::min(next_i, runs - kLanes<T>);
      const int64_t j = std::min(next_j, length - kLanes<T>);
      Vector<T> square[kLanes<T>];
      unroll<kLanes<T>>([&](int c) { square[c] = load(in + (j + c) * stride + i); });
      transpose<T>(square);
      unroll<kLanes<T>>([&](int r) { store(out + (i + r) * length + j, square[r]); });
    }
  }
}

template <class T, class Stored>
void gather(const Instruction& instruction, char* const* bases) {
  T* __restrict out = locate<T>(instruction.out, bases);
  const Stored* __restrict in = locate<Stored>(instruction.in[0], bases);
  const int64_t length = instruction.layout->length;
  const int64_t stride = instruction.layout->stride;
  const auto each_run = [&, starts = std::span(instruction.layout->starts)](auto copy) {
    for (const int64_t start : starts) {
      copy(in + start);
      out += length;
    }
  };
  // Arithmetic runs on to the end of the last vector, and stale denormals there would slow it.
  store(out + instruction.count / kLanes<T> * kLanes<T>, Vector<T>{});
  if constexpr (std::is_same_v<T, Stored>) {
    const Layout& layout = *instruction.layout;
    if (layout.transposed && stride > 1 &&
        std::min(length, std::ssize(layout.starts)) >= kLanes<T>) {
      gather_transposed(out, in, layout);
      return;
    }
  }
  if (stride == 0 && length <= kLanes<T>) {
    each_run([&](const Stored* run) { store(out, splat(convert<T>(*run))); });
  } else if (stride == 0) {
    each_run([&](const Stored* run) {
      const Vector<T> value = splat(convert<T>(*run));
      for (int64_t i = 0; i < length; i += kLanes<T>) store(out + i, value);
    });
  } else if (stride != 1) {
    each_run([&](const Stored* run) {
      for (int64_t i = 0; i < length; ++i) out[i] = convert<T>(run[i * stride]);
    });
  } else if constexpr (std::is_same_v<T, Stored>) {
    each_run([&](const T* run) {
      int64_t i = 0;
      for (; i + kLanes<T> <= length; i += kLanes<T>) store(out + i, load(run + i));
      if (i < length) store(out + i, load_first(run + i, length - i));
    });
  } else {
    each_run([&](const Stored* run) {
      for (int64_t i = 0; i < length; ++i) out[i] = convert<T>(run[i]);
    });
  }
}

template <class T>
void permute_windows(const Instruction& instruction, char* const* bases) {
  T* out = locate<T>(instruction.out, bases);
  const T* in = locate<T>(instruction.in[0], bases);
  const int32_t* choices = instruction.layout->choices.data();
  for (const Window window : instruction.layout->windows) {
    const T* start = in + window.start;
    const bool is_long = window.length > kLanes<T>;
    const Vector<T> low = is_long ? load(start) : load_first(start, window.length);
    const Vector<T> high = is_long ? load_first(start + kLanes<T>, window.length - kLanes<T>) : low;
    store(out, choose_words(low, high, choices + window.choice));
    out += kLanes<T>;
  }
}

template <class T>
void copy_dense(T* to, const T* from, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(to + i, load(from + i));
  if (i < count) store_first(to + i, load_first(from + i, count - i), count - i);
}

template <class T>
void store_dense(const Instruction& instruction, char* const* bases) {
  copy_dense(locate<T>(instruction.out, bases), locate<T>(instruction.in[0], bases),
             instruction.count);
}

template <class T, class Stored>
void scatter(const Instruction& instruction, char* const* bases) {
  Stored* __restrict out = locate<Stored>(instruction.out, bases);
  const T* __restrict in = locate<T>(instruction.in[0], bases);
  const int64_t length = instruction.layout->length;
  const int64_t stride = instruction.layout->stride;
  const double scale = instruction.layout->scale;
  const auto each_run = [&, starts = std::span(instruction.layout->starts)](auto copy) {
    for (const int64_t start : starts) {
      copy(out + start);
      in += length;
    }
  };
  if (scale != 1) {
    each_run([&](Stored* run) {
      for (int64_t i = 0; i < length; ++i) run[i * stride] = convert<Stored>(in[i] * scale);
    });
  } else if (stride != 1 || length == 1) {
    each_run([&](Stored* run) {
      for (int64_t i = 0; i < length; ++i) run[i * stride] = convert<Stored>(in[i]);
    });
  } else if constexpr (std::is_same_v<T, Stored>) {
    each_run([&](T* run) { copy_dense(run, in, length); });
  } else {
    each_run([&](Stored* run) {
      for (int64_t i = 0; i < length; ++i) run[i] = convert<Stored>(in[i]);
    });
  }
}

// Terms are added in eights and then in sixty-fours, for accuracy and to hide latency.
template <class T, class Term>
Vector<T> sum_terms(int64_t count, Term term) {
  const auto four = [&](int64_t i) {
    return (term(i) + term(i + 1)) + (term(i + 2) + term(i + 3));
  };
  Vector<T> sum{};
  int64_t i = 0;
  while (i + 8 <= count) {
    Vector<T> part{};
    for (const int64_t end = std::min(count, i + 64); i + 8 <= end; i += 8)
      part += four(i) + four(i + 4);
    sum += part;
  }
  for (; i < count; ++i) sum += term(i);
  return sum;
}

template <class T, int summed>
void fold_short_rows(T* __restrict out, const T* __restrict in, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    T sum = 0;
    unroll<summed>([&](int i) { sum += in[row * summed + i]; });
    out[row] = sum;
  }
}

template <class T>
void fold_rows(T* out, const T* in, int64_t rows, int64_t summed) {
  const int64_t vectors = summed / kLanes<T>;
  const int64_t rest = summed % kLanes<T>;
  int64_t row = 0;
  // Many short rows are summed side by side, and share the work of summing across lanes.
  for (; vectors <= 16 && row + kLanes<T> <= rows; row += kLanes<T>, in += kLanes<T> * summed) {
    Vector<T> sums[kLanes<T>];
    unroll<kLanes<T>>([&](int r) {
      sums[r] = rest == 0 ? Vector<T>{} : load_first(in + (r + 1) * summed - rest, rest);
    });
    for (int64_t i = 0; i < vectors; ++i) {
      unroll<kLanes<T>>([&](int r) { sums[r] += load(in + r * summed + i * kLanes<T>); });
    }
    store(out + row, sum_each<T, kLanes<T>>(sums));
  }
  for (; row < rows; ++row, in += summed) {
    Vector<T> sum = sum_terms<T>(vectors, [&](int64_t i) { return load(in + i * kLanes<T>); });
    if (rest != 0) sum += load_first(in + summed - rest, rest);
    out[row] = sum_lanes(sum);
  }
}

template <class T>
void fold_columns(T* out, const T* in, int64_t summed, int64_t inner) {
  int64_t j = 0;
  // For a few long rows, four vectors share the cost of the loop over rows.
  for (; summed <= 16 && j + 4 * kLanes<T> <= inner; j += 4 * kLanes<T>) {
    Vector<T> sums[4] = {};
    for (int64_t i = 0; i < summed; ++i) {
      unroll<4>([&](int v) { sums[v] += load(in + i * inner + j + v * kLanes<T>); });
    }
    unroll<4>([&](int v) { store(out + j + v * kLanes<T>, sums[v]); });
  }
  for (; j + kLanes<T> <= inner; j += kLanes<T>) {
    store(out + j, sum_terms<T>(summed, [&](int64_t i) { return load(in + i * inner + j); }));
  }
  if (j == inner) return;
  store(out + j,
        sum_terms<T>(summed, [&](int64_t i) { return load_first(in + i * inner + j, inner - j); }));
}

template <class T>
[[gnu::flatten]] void fold(const Instruction& instruction, char* const* bases) {
  T* out = locate<T>(instruction.out, bases);
  const T* in = locate<T>(instruction.in[0], bases);
  const int64_t count = instruction.count;
  const int64_t summed = instruction.summed;
  const int64_t inner = instruction.inner;
  if (inner > 1) {
    for (int64_t i = 0; i < count; i += inner)
      fold_columns(out + i, in + i * summed, summed, inner);
  } else if (summed == 2) {
    fold_short_rows<T, 2>(out, in, count);
  } else if (summed == 3) {
    fold_short_rows<T, 3>(out, in, count);
  } else if (summed == 4) {
    fold_short_rows<T, 4>(out, in, count);
  } else {
    fold_rows(out, in, count, summed);
  }
}

template <class T>
void accumulate(const Instruction& instruction, char* const* bases) {
  double* __restrict sums = locate<double>(instruction.out, bases);
  const T* __restrict in = locate<T>(instruction.in[0], bases);
  for (int64_t i = 0; i < instruction.count; ++i) sums[i] += in[i];
}

void prefetch(const Instruction& instruction, char* const* bases) {
  const char* from = locate<char>(instruction.in[0], bases);
  for (int64_t i = 0; i < instruction.count; i += kCacheLine) __builtin_prefetch(from + i, 0, 2);
}

template <class T, class Stored>
Routine move_routine_for(Move move) {
  switch (move) {
    case Move::Splat:
      return splat_element<T, Stored>;
    case Move::Gather:
      return gather<T, Stored>;
    case Move::Permute:
      return permute_windows<T>;
    case Move::Store:
      return store_dense<T>;
    case Move::Scatter:
      return scatter<T, Stored>;
    case Move::Fold:
      return fold<T>;
    case Move::Accumulate:
      return accumulate<T>;
    case Move::Prefetch:
      return prefetch;
  }
  return nullptr;
}

template <class T>
Routine move_routine_for(Move move, Element stored) {
  if (stored == Element::Bool) return move_routine_for<T, uint8_t>(move);
  return stored == Element::F32 ? move_routine_for<T, float>(move)
                                : move_routine_for<T, double>(move);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
Routine move_routine(Element compute, Move move, Element stored) {
  return compute == Element::F32 ? CPU_CAPABILITY::move_routine_for<float>(move, stored)
                                 : CPU_CAPABILITY::move_routine_for<double>(move, stored);
}

template Routine move_routine<CPU_CAPABILITY::kIsa>(Element, Move, Element);

}  // namespace anf::kernels::cpu
