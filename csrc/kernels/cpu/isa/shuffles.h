// Exchanges of lanes among vectors.
#pragma once

#include <utility>

#include "kernels/cpu/isa/simd.h"

namespace anf::kernels::cpu::CPU_CAPABILITY {

// In runs of `run` lanes: a = a0 a1 a2 a3 and b = b0 b1 b2 b3 become a0 b0 a2 b2 and a1 b1 a3 b3.
template <int run, class V>
void exchange(V& a, V& b) {
  constexpr int kCount = kLanes<Lane<V>>;
  [&]<int... i>(std::integer_sequence<int, i...>) {
    const V even = __builtin_shufflevector(a, b, (i / run % 2 == 0 ? i : kCount + i - run)...);
    b = __builtin_shufflevector(a, b, (i / run % 2 == 0 ? i + run : kCount + i)...);
    a = even;
  }(std::make_integer_sequence<int, kCount>{});
}

// Transposes a square of vectors.
template <class T, int run = kLanes<T> / 2>
void transpose(Vector<T>* rows) {
  unroll<kLanes<T>>([&](int i) {
    if (i / run % 2 == 0) exchange<run>(rows[i], rows[i + run]);
  });
  if constexpr (run > 1) transpose<T, run / 2>(rows);
}

// Lane i of the result is the sum of rows[i], for i < count. It overwrites the rows.
template <class T, int count, int run = 1>
Vector<T> sum_each(Vector<T>* rows) {
  if constexpr (run == kLanes<T>) {
    return rows[0];
  } else {
    unroll<(count + 1) / 2>([&](int64_t i) {
      Vector<T> a = rows[2 * i];
      Vector<T> b = rows[count == 1 ? 0 : 2 * i + 1];
      exchange<run>(a, b);
      rows[i] = a + b;
    });
    return sum_each<T, (count + 1) / 2, 2 * run>(rows);
  }
}

}  // namespace anf::kernels::cpu::CPU_CAPABILITY
