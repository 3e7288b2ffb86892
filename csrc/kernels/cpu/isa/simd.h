// Vectors of this build's width. They are the compiler's own vector types, so code that uses them
// is the same for every width, and only the few functions here name an instruction.
#pragma once

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/cpu/routines.h"

// A namespace for each instruction set keeps the linker from mixing their inline functions.
namespace anf::kernels::cpu::CPU_CAPABILITY {

#if defined(CPU_CAPABILITY_AVX512)
constexpr Isa kIsa = Isa::Avx512;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr Isa kIsa = Isa::Avx2;
#else
constexpr Isa kIsa = Isa::Default;
#endif

constexpr int64_t kVectorBytes = vector_bytes(kIsa);
constexpr int kRegisters = kIsa == Isa::Avx512 ? 32 : 16;

template <class T, int64_t bytes>
struct VectorType {
  using type [[gnu::vector_size(bytes)]] = T;
};

template <class T, int64_t bytes = kVectorBytes>
using Vector = typename VectorType<T, bytes>::type;

template <class T>
constexpr int64_t kLanes = kVectorBytes / sizeof(T);

template <class V>
using Lane = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

// What a comparison gives: signed integers with the size of the lanes.
template <class V>
using Bits = decltype(std::declval<V>() < std::declval<V>());

using Floats = Vector<float>;
using Doubles = Vector<double>;

template <class V>
Bits<V> to_bits(V x) {
  return __builtin_bit_cast(Bits<V>, x);
}

template <class V>
V from_bits(Bits<V> bits) {
  return __builtin_bit_cast(V, bits);
}

template <class T>
Vector<T> splat(T value) {
  return value - Vector<T>{};  // Unlike adding 0, this keeps -0.
}

template <class T>
Vector<T> load(const T* from) {
  Vector<T> x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class T>
void store(T* to, Vector<T> x) {
  std::memcpy(to, &x, sizeof x);
}

// Set in the first `count` lanes.
template <class T>
Bits<Vector<T>> first_lanes(int64_t count) {
  using Mask = Bits<Vector<T>>;
  Mask positions{};
  for (int i = 0; i < kLanes<T>; ++i) positions[i] = i;
  return positions < static_cast<Lane<Mask>>(count);
}

// multiply_add(a, b, c) is a * b + c, rounded once if the hardware can.
// at_least and at_most keep a NaN in x, and ignore one in the bound.
// load_first reads `count` <= kLanes elements and no others, and fills up with zeros.
#if defined(CPU_CAPABILITY_AVX512)
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
inline Floats at_least(Floats x, Floats bound) { return _mm512_max_ps(bound, x); }
inline Doubles at_least(Doubles x, Doubles bound) { return _mm512_max_pd(bound, x); }
inline Floats at_most(Floats x, Floats bound) { return _mm512_min_ps(bound, x); }
inline Doubles at_most(Doubles x, Doubles bound) { return _mm512_min_pd(bound, x); }
inline Floats load_first(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
}
inline Doubles load_first(const double* from, int64_t count) {
  return _mm512_maskz_loadu_pd((1U << count) - 1, from);
}
#elif defined(CPU_CAPABILITY_AVX2)
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
inline Floats at_least(Floats x, Floats bound) { return _mm256_max_ps(bound, x); }
inline Doubles at_least(Doubles x, Doubles bound) { return _mm256_max_pd(bound, x); }
inline Floats at_most(Floats x, Floats bound) { return _mm256_min_ps(bound, x); }
inline Doubles at_most(Doubles x, Doubles bound) { return _mm256_min_pd(bound, x); }
inline Floats load_first(const float* from, int64_t count) {
  return _mm256_maskload_ps(from, __builtin_bit_cast(__m256i, first_lanes<float>(count)));
}
inline Doubles load_first(const double* from, int64_t count) {
  return _mm256_maskload_pd(from, __builtin_bit_cast(__m256i, first_lanes<double>(count)));
}
#else
template <class V>
V multiply_add(V a, V b, V c) {
  return a * b + c;
}
template <class V>
V at_least(V x, V bound) {
  return bound > x ? bound : x;
}
template <class V>
V at_most(V x, V bound) {
  return bound < x ? bound : x;
}
template <class T>
Vector<T> load_first(const T* from, int64_t count) {
  Vector<T> x{};
  for (int i = 0; i < kLanes<T>; ++i) x[i] = i < count ? from[i] : 0;
  return x;
}
#endif

template <int which, class V>
auto half(V x) {
  constexpr int kHalf = sizeof(V) / sizeof(Lane<V>) / 2;
  return [x]<int... i>(std::integer_sequence<int, i...>) {
    return __builtin_shufflevector(x, x, (which * kHalf + i)...);
  }(std::make_integer_sequence<int, kHalf>{});
}

// Writes `count` elements, fewer than x has. Masked stores are slow on AMD's processors.
template <class T, class V>
void store_first(T* to, V x, int64_t count) {
  constexpr int64_t kHalf = sizeof(V) / sizeof(T) / 2;
  if constexpr (kHalf == 1) {
    if (count != 0) *to = x[0];
  } else {
    const auto low = half<0>(x);
    if (count < kHalf) {
      store_first(to, low, count);
    } else {
      std::memcpy(to, &low, sizeof low);
      store_first(to + kHalf, half<1>(x), count - kHalf);
    }
  }
}

// Combines all lanes, as a tree.
template <class V, class Combine>
Lane<V> reduce_lanes(V x, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(Lane<V>)) {
    return combine(x[0], x[1]);
  } else {
    return reduce_lanes(combine(half<0>(x), half<1>(x)), combine);
  }
}

template <class V>
Lane<V> sum_lanes(V x) {
  return reduce_lanes(x, [](auto a, auto b) { return a + b; });
}

// Whether a comparison holds in any lane.
template <class Mask>
bool has_any(Mask mask) {
#if defined(CPU_CAPABILITY_AVX512)
  const auto bits = __builtin_bit_cast(__m512i, mask);
  return _mm512_test_epi32_mask(bits, bits) != 0;
#else
  return reduce_lanes(mask, [](auto a, auto b) { return a | b; }) != 0;
#endif
}

// Calls f(0) ... f(count - 1) with no loop, so that arrays indexed by them stay in registers.
template <int count, class F>
void unroll(F f) {
  [&]<int... i>(std::integer_sequence<int, i...>) {
    (f(i), ...);
  }(std::make_integer_sequence<int, count>{});
}

}  // namespace anf::kernels::cpu::CPU_CAPABILITY
