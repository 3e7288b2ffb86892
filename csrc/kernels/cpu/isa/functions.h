// The elementary functions that prebuilt kernels use, on vectors. Each lane's result depends on
// that lane alone.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/cpu/isa/simd.h"
#include "kernels/polynomials.h"

namespace anf::kernels::cpu::CPU_CAPABILITY {

template <class V>
Bits<V> sign_bit(V x) {
  return to_bits(x) & to_bits(-V{});
}

template <class V>
V flip_sign(V x, Bits<V> sign) {
  return from_bits<V>(to_bits(x) ^ sign);
}

template <class V>
V abs(V x) {
  return from_bits<V>(to_bits(x) & ~to_bits(-V{}));
}

template <class V, class T, int count>
V polynomial(V x, const T (&coefficients)[count]) {
  V sum = splat(coefficients[0]);
  unroll<count - 1>([&](int i) { sum = multiply_add(sum, x, splat(coefficients[i + 1])); });
  return sum;
}

// 2^n. Only the low bits of n count.
template <class V, class T = Lane<V>>
V power_of_two(Bits<V> n) {
  return from_bits<V>((n + (std::numeric_limits<T>::max_exponent - 1)) << kFractionBits<T>);
}

// exp(x) = 2^n (1 + fraction)
template <class V>
struct Exponential {
  Bits<V> n;  // In the low bits
  V fraction;
};

template <class V, class T = Lane<V>>
Exponential<V> split_exp(V x) {
  const V rounded = multiply_add(x, splat(std::numbers::log2e_v<T>), splat(kRounder<T>));
  const V n = rounded - kRounder<T>;
  V r = x;
  unroll<2>([&](int i) { r = multiply_add(n, splat(-Constants<T>::kLog2[i]), r); });
  return {to_bits(rounded), multiply_add(polynomial(r, Constants<T>::kExp), r * r, r)};
}

template <class V, class T = Lane<V>>
V exp(V x) {
  using C = Constants<T>;
  const auto [n, fraction] =
      split_exp(at_most(at_least(x, splat(C::kExpZero)), splat(C::kExpInfinite)));
  // Two factors reach denormals and infinity. Zero has its own, since underflow can be slow.
  const Bits<V> half = n >> 1;
  const V first = power_of_two<V>(half);
  const V second = x < C::kExpZero ? V{} : power_of_two<V>(n - half);
  return multiply_add(fraction, first, first) * second;
}

// With x = 2^n (1 + f) and s = f / (2 + f): log(x) = n log(2) + 2 atanh(s), and 2 s = f - s f.
template <class V, class T = Lane<V>>
V log(V x) {
  using C = Constants<T>;
  using Limits = std::numeric_limits<T>;
  const Bits<V> is_denormal = x < Limits::min();
  const Bits<V> bits = to_bits(is_denormal ? x * (1 / Limits::epsilon()) : x);
  const Bits<V> exponent =
      (bits - to_bits(splat(std::numbers::sqrt2_v<T> / 2))) >> kFractionBits<T>;
  const V f = from_bits<V>(bits - (exponent << kFractionBits<T>)) - 1;
  const V n =
      from_bits<V>(exponent - (is_denormal & kFractionBits<T>)+to_bits(splat(kRounder<T>))) -
      kRounder<T>;
  const V s = f / (2 + f);
  const V square = s * s;
  const V small =
      multiply_add(s, multiply_add(polynomial(square, C::kLog), square, -f), n * C::kLog2[1]);
  const V y = multiply_add(n, splat(C::kLog2[0]), f + small);
  const V if_not_positive = x == 0 ? splat(-Limits::infinity()) : splat(Limits::quiet_NaN());
  return x > 0 ? (x == Limits::infinity() ? x : y) : if_not_positive;
}

// For |x| <= kLargestAngle. It needs a fused multiply_add.
template <bool is_cosine, class V, class T = Lane<V>>
V sine_or_cosine(V x) {
  using C = Constants<T>;
  V r = abs(x);
  const V rounded = multiply_add(r, splat(2 * std::numbers::inv_pi_v<T>), splat(kRounder<T>));
  const V n = rounded - kRounder<T>;
  unroll<3>([&](int i) { r = multiply_add(n, splat(-C::kHalfPi[i]), r); });
  const V square = r * r;
  const V sine = multiply_add(polynomial(square, C::kSin), r * square, r);
  const V cosine = multiply_add(multiply_add(polynomial(square, C::kCos), square, splat(T{-0.5})),
                                square, splat(T{1}));
  const Bits<V> quadrant = to_bits(rounded) + (is_cosine ? 1 : 0);
  constexpr int kSign = 8 * sizeof(T) - 1;
  const V y = flip_sign((quadrant << kSign) < 0 ? cosine : sine, (quadrant >> 1) << kSign);
  return is_cosine ? y : flip_sign(y, sign_bit(x));
}

}  // namespace anf::kernels::cpu::CPU_CAPABILITY
