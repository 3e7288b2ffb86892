// The constants of the elementary functions.
//
// Every polynomial interpolates the function named beside it at the Chebyshev nodes of the range
// given, widened by under 1%. Its highest power comes first.
#pragma once

#include <limits>

namespace anf::kernels {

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

}  // namespace anf::kernels
