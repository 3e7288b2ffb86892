// Elementary functions on vectors. Each lane's result depends on that lane alone.
//
// Every polynomial interpolates the function named beside it at the Chebyshev nodes of the range
// given, widened by under 1%. Its highest power comes first.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/cpu/isa/simd.h"

namespace anf::kernels::cpu::CPU_CAPABILITY {

template <class T>
struct Constants;

template <>
struct Constants<float> {
  // (exp(r) - 1 - r) / r^2, for |r| <= log(2) / 2
  static constexpr float kExp[] = {0.001392625F, 0.008363233F, 0.041666552F, 0.16666576F, 0.5F};
  // (sin(r) - r) / r^3 and (cos(r) - 1 + r^2 / 2) / r^4, in r^2, for |r| <= pi / 4
  static constexpr float kSin[] = {-0.00019585872F, 0.008332739F, -0.16666664F};
  static constexpr float kCos[] = {2.454592e-05F, -0.0013888293F, 0.041666664F};
  // (2 atanh(s) - 2 s) / s^3, in s^2, for |s| <= 3 - sqrt(8)
  static constexpr float kLog[] = {0.295841F, 0.39988688F, 0.66666687F};
  // erf(x) / x - 1, in x^2, for |x| <= 1
  static constexpr float kErf[] = {7.875875e-05F, -0.00080168643F, 0.0051890872F, -0.026854211F,
                                   0.11283594F,   -0.37612626F,    0.12837917F};
  // log(erfc(1 + t)), for 0 <= t <= 3
  static constexpr float kLogErfc[] = {-1.3272362e-05F, 0.00022403049F, -0.0018094488F,
                                       0.009732538F,    -0.041311335F,  -0.84320414F,
                                       -2.6389534F,     -1.8496058F};
  // Sums of parts. The first part of log(2) is short, so its multiples are exact.
  static constexpr float kLog2[] = {0x1.62ep-1F, 3.1946185e-05F};
  static constexpr float kHalfPi[] = {0x1.921fb6p+0F, -0x1.777a5cp-25F, -0x1.ee59dap-50F};
  static constexpr float kExpZero = -104, kExpInfinite = 89, kTanhOne = 10;
  static constexpr float kLargestAngle = 16384;
};

template <>
struct Constants<double> {
  static constexpr double kExp[] = {2.09147553258932e-09,
                                    2.5105312729622103e-08,
                                    2.755727347871858e-07,
                                    2.755725517000089e-06,
                                    2.480158732567746e-05,
                                    0.0001984126987500228,
                                    0.0013888888888883711,
                                    0.008333333333326084,
                                    0.04166666666666667,
                                    0.1666666666666667,
                                    0.5};
  static constexpr double kSin[] = {1.5917004559631616e-10, -2.5051116171098062e-08,
                                    2.7557316027045593e-06, -0.00019841269836612423,
                                    0.00833333333333085,    -0.16666666666666666};
  static constexpr double kCos[] = {-1.1381928798322259e-11, 2.087613646297672e-09,
                                    -2.7557317224493937e-07, 2.480158729867426e-05,
                                    -0.0013888888888887337,  0.041666666666666664};
  static constexpr double kLog[] = {0.14621885923046002, 0.15331280911137393, 0.18182902409658547,
                                    0.22222210952099322, 0.2857142862709691,  0.3999999999989703,
                                    0.666666666666667};
  static constexpr double kLog2[] = {0x1.62e42feep-1, 1.9082149292705877e-10};
  static constexpr double kHalfPi[] = {0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54,
                                       -0x1.f1976b7ed8fbcp-110};
  static constexpr double kExpZero = -746, kExpInfinite = 710, kTanhOne = 20;
  static constexpr double kLargestAngle = 1e9;
};

template <class T>
constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;

// Adding this rounds to an integer, and leaves that integer in the low bits.
template <class T>
constexpr T kRounder = T{1.5} / std::numeric_limits<T>::epsilon();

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

// The second term makes up for the rounding of 1 + x.
template <class V, class T = Lane<V>>
V log1p(V x) {
  const V sum = 1 + x;
  const V y = log(sum);
  const V corrected = abs(y) == std::numeric_limits<T>::infinity() ? y : y + (x - (sum - 1)) / sum;
  return x == 0 ? x : corrected;
}

// 1 / (1 + exp(-x)), which is 0 once the exponential overflows, as in ATen.
template <class V, class T = Lane<V>>
V sigmoid(V x) {
  using C = Constants<T>;
  const auto [n, fraction] =
      split_exp(at_most(at_least(-x, splat(-2 * C::kTanhOne)), splat(C::kExpInfinite)));
  const V scale = power_of_two<V>(n - 1);
  return 1 / multiply_add(multiply_add(fraction, scale, scale), splat(T{2}), splat(T{1}));
}

// e / (e + 2) with e = expm1(2 |x|), in which nothing cancels for small x.
template <class V, class T = Lane<V>>
V tanh(V x) {
  const V size = at_most(abs(x), splat(Constants<T>::kTanhOne));
  const auto [n, fraction] = split_exp(size + size);
  const V scale = power_of_two<V>(n);
  const V e = multiply_add(fraction, scale, scale - 1);
  return flip_sign(e / (e + 2), sign_bit(x));
}

inline Floats erf(Floats x) {
  using C = Constants<float>;
  const Floats size = at_most(abs(x), splat(4.0F));
  const Floats near = multiply_add(polynomial(size * size, C::kErf), size, size);
  const auto [n, fraction] = split_exp(polynomial(size - 1, C::kLogErfc));
  const auto scale = power_of_two<Floats>(n);
  const Floats far = 1 - multiply_add(fraction, scale, scale);
  return flip_sign(size >= 1 ? far : near, sign_bit(x));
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
