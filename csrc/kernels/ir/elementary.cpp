#include "kernels/ir/elementary.h"

#include <cmath>
#include <limits>
#include <numbers>
#include <span>

#include "kernels/polynomials.h"

namespace anf::kernels::ir {
namespace {

Value fma(Value a, Value b, Value c) { return apply(Op::Fma, {a, b, c}); }
Value abs(Value x) { return apply(Op::Abs, {x}); }
Value is_nan(Value x) { return not_equal(x, x); }

// These keep a NaN in x.
Value at_least(Value x, Value bound) { return select(x < bound, bound, x); }
Value at_most(Value x, Value bound) { return select(bound < x, bound, x); }

Value from_library(Math math, const Values& operands) {
  return operands[0].builder->add(Op::Library, operands[0].type(), operands,
                                  static_cast<int64_t>(math));
}

template <class T>
class Functions {
 public:
  static Value exp(Value x) {
    const auto [n, fraction] =
        split_exp(at_most(at_least(x, x.like(C::kExpZero)), x.like(C::kExpInfinite)));
    // Two factors reach denormals and infinity. Zero has its own, since underflow can be slow.
    const Value half = n >> 1;
    const Value first = power_of_two(half);
    const Value second = select(x < x.like(C::kExpZero), x.like(0), power_of_two(n - half));
    return fma(fraction, first, first) * second;
  }

  // Half of it is computed, since 2^n may overflow where the result doesn't.
  static Value expm1(Value x) {
    const auto [n, fraction] = split_exp(clamped_for_exp(x));
    const Value half = power_of_two(n - n.like(1));
    const Value y = fma(fraction, half, half - x.like(0.5));
    return select(abs(x) < x.like(Limits::epsilon() / 2), x, y + y);
  }

  // With x = 2^n (1 + f) and s = f / (2 + f): log(x) = n log(2) + 2 atanh(s), and 2 s = f - s f.
  static Value log(Value x) {
    const Value is_denormal = x < x.like(Limits::min());
    const Value bits = to_bits(select(is_denormal, x * x.like(1 / Limits::epsilon()), x));
    const Value exponent =
        (bits - to_bits(x.like(std::numbers::sqrt2_v<T> / 2))) >> kFractionBits<T>;
    const Value f = from_bits(bits - (exponent << kFractionBits<T>)) - x.like(1);
    const Value shift = select(is_denormal, bits.like(kFractionBits<T>), bits.like(0));
    const Value rounder = x.like(kRounder<T>);
    const Value n = from_bits(exponent - shift + to_bits(rounder)) - rounder;
    const Value s = f / (x.like(2) + f);
    const Value square = s * s;
    const Value small =
        fma(s, fma(polynomial(square, C::kLog), square, -f), n * x.like(C::kLog2[1]));
    const Value y = fma(n, x.like(C::kLog2[0]), f + small);
    const Value infinity = x.like(Limits::infinity());
    const Value otherwise = select(equal(x, x.like(0)), -infinity, x.like(Limits::quiet_NaN()));
    return select(x.like(0) < x, select(equal(x, infinity), x, y), otherwise);
  }

  // The second term makes up for the rounding of 1 + x.
  static Value log1p(Value x) {
    const Value sum = x.like(1) + x;
    const Value y = log(sum);
    const Value corrected = y + (x - (sum - x.like(1))) / sum;
    return select(equal(x, x.like(0)), x,
                  select(equal(abs(y), x.like(Limits::infinity())), y, corrected));
  }

  // 1 / (1 + exp(-x)), which is 0 once the exponential overflows, as in ATen.
  static Value sigmoid(Value x) {
    const auto [n, fraction] = split_exp(clamped_for_exp(-x));
    const Value scale = power_of_two(n - n.like(1));
    return x.like(1) / fma(fma(fraction, scale, scale), x.like(2), x.like(1));
  }

  // e / (e + 2) with e = expm1(2 |x|), in which nothing cancels for small x.
  static Value tanh(Value x) {
    const Value size = at_most(abs(x), x.like(C::kTanhOne));
    const auto [n, fraction] = split_exp(size + size);
    const Value scale = power_of_two(n);
    const Value e = fma(fraction, scale, scale - x.like(1));
    return flip_sign(e / (e + x.like(2)), sign_bit(x));
  }

  static Value erf(Value x) {
    if (sizeof(T) == 8) return from_library(Math::Erf, {x});
    using Floats = Constants<float>;
    const Value size = at_most(abs(x), x.like(4));
    const Value near = fma(polynomial(size * size, Floats::kErf), size, size);
    const auto [n, fraction] = split_exp(polynomial(size - x.like(1), Floats::kLogErfc));
    const Value scale = power_of_two(n);
    const Value far = x.like(1) - fma(fraction, scale, scale);
    return flip_sign(select(x.like(1) <= size, far, near), sign_bit(x));
  }

  // Only the lanes with large angles take the library's result, so none depends on its neighbours.
  static Value sine_or_cosine(Value x, Math math) {
    const Value usual = of_small_angle(x, math == Math::Cos);
    const Value is_large = x.like(C::kLargestAngle) < abs(x);
    const auto mixed = [&] { return Values{select(is_large, from_library(math, {x}), usual)}; };
    return x.builder->choose(any(is_large), mixed, [&] { return Values{usual}; })[0];
  }

  static Value of_small_angle(Value x, bool is_cosine) {
    Value r = abs(x);
    const Value rounded = fma(r, x.like(2 * std::numbers::inv_pi_v<T>), x.like(kRounder<T>));
    const Value n = rounded - x.like(kRounder<T>);
    for (const T part : C::kHalfPi) r = fma(n, x.like(-part), r);
    const Value square = r * r;
    const Value sine = fma(polynomial(square, C::kSin), r * square, r);
    const Value cosine =
        fma(fma(polynomial(square, C::kCos), square, x.like(-0.5)), square, x.like(1));
    Value quadrant = to_bits(rounded);
    if (is_cosine) quadrant = quadrant + quadrant.like(1);
    const Value is_odd = (quadrant << kSign) < quadrant.like(0);
    const Value y = flip_sign(select(is_odd, cosine, sine), (quadrant >> 1) << kSign);
    return is_cosine ? y : flip_sign(y, sign_bit(x));
  }

  // Beside this much, no fraction has room. Larger numbers have none.
  static Value round(Value x) {
    const Value whole = x.like(1 / Limits::epsilon());
    return select(abs(x) < whole, flip_sign(abs(x) + whole - whole, sign_bit(x)), x);
  }

  static Value compute(Math math, Value x) {
    switch (math) {
      case Math::Round:
        return round(x);
      case Math::Exp:
        return exp(x);
      case Math::Expm1:
        return expm1(x);
      case Math::Log:
        return log(x);
      case Math::Log1p:
        return log1p(x);
      case Math::Tanh:
        return tanh(x);
      case Math::Sigmoid:
        return sigmoid(x);
      case Math::Erf:
        return erf(x);
      case Math::Sin:
      case Math::Cos:
        return sine_or_cosine(x, math);
      default:
        return from_library(math, {x});
    }
  }

 private:
  using C = Constants<T>;
  using Limits = std::numeric_limits<T>;
  static constexpr int kSign = 8 * sizeof(T) - 1;

  static Value to_bits(Value x) { return bitcast(x, sizeof(T) == 4 ? Scalar::I32 : Scalar::I64); }
  static Value from_bits(Value x) { return bitcast(x, sizeof(T) == 4 ? Scalar::F32 : Scalar::F64); }
  static Value sign_bit(Value x) { return to_bits(x) & to_bits(x.like(-0.0)); }
  static Value flip_sign(Value x, Value sign) { return from_bits(to_bits(x) ^ sign); }

  // Below this range, the exponential is lost beside 1.
  static Value clamped_for_exp(Value x) {
    return at_most(at_least(x, x.like(-2 * C::kTanhOne)), x.like(C::kExpInfinite));
  }

  template <class Coefficients>
  static Value polynomial(Value x, const Coefficients& coefficients) {
    Value sum = x.like(coefficients[0]);
    for (const auto next : std::span(coefficients).subspan(1)) sum = fma(sum, x, x.like(next));
    return sum;
  }

  // 2^n. Only the low bits of n count.
  static Value power_of_two(Value n) {
    return from_bits((n + n.like(Limits::max_exponent - 1)) << kFractionBits<T>);
  }

  // The n, in the low bits, and the fraction for which exp(x) = 2^n (1 + fraction).
  static std::pair<Value, Value> split_exp(Value x) {
    const Value rounded = fma(x, x.like(std::numbers::log2e_v<T>), x.like(kRounder<T>));
    const Value n = rounded - x.like(kRounder<T>);
    Value r = x;
    for (const T part : C::kLog2) r = fma(n, x.like(-part), r);
    return {to_bits(rounded), fma(polynomial(r, C::kExp), r * r, r)};
  }
};

}  // namespace

std::string_view library_name(Math math) {
  using enum Math;
  static constexpr auto kNames =
      std::to_array<std::pair<Math, std::string_view>>({{Erf, "erf"},
                                                        {Sin, "sin"},
                                                        {Cos, "cos"},
                                                        {Tan, "tan"},
                                                        {Asin, "asin"},
                                                        {Acos, "acos"},
                                                        {Atan, "atan"},
                                                        {Sinh, "sinh"},
                                                        {Cosh, "cosh"},
                                                        {Atanh, "atanh"},
                                                        {Exp2, "exp2"},
                                                        {Log2, "log2"},
                                                        {Log10, "log10"},
                                                        {Erfc, "erfc"},
                                                        {Lgamma, "lgamma"},
                                                        {Pow, "pow"},
                                                        {Atan2, "atan2"},
                                                        {Hypot, "hypot"},
                                                        {Fmod, "fmod"}});
  for (const auto& [known, name] : kNames) {
    if (known == math) return name;
  }
  return {};
}

Value compute(Math math, const Values& operands) {
  const Value a = operands[0];
  const Value b = operands.back();
  switch (math) {
    case Math::Neg:
      return -a;
    case Math::Abs:
      return abs(a);
    case Math::Sign:
      return select(a.like(0) < a, a.like(1), select(a < a.like(0), a.like(-1), a.like(0)));
    case Math::Sqrt:
      return apply(Op::Sqrt, {a});
    case Math::Rsqrt:
      return a.like(1) / apply(Op::Sqrt, {a});
    case Math::Reciprocal:
      return a.like(1) / a;
    case Math::Floor:
      return apply(Op::Floor, {a});
    case Math::Ceil:
      return apply(Op::Ceil, {a});
    case Math::Add:
      return a + b;
    case Math::Sub:
      return a - b;
    case Math::Mul:
      return a * b;
    case Math::Div:
      return a / b;
    case Math::Pow:
    case Math::Atan2:
    case Math::Hypot:
    case Math::Fmod:
      return from_library(math, {a, b});
    case Math::Maximum:
      return select(is_nan(b), b, at_least(a, b));
    case Math::Minimum:
      return select(is_nan(b), b, at_most(a, b));
    case Math::Less:
      return a < b;
    case Math::LessEqual:
      return a <= b;
    case Math::Equal:
      return equal(a, b);
    case Math::NotEqual:
      return not_equal(a, b);
    case Math::Where:
      return select(a, operands[1], b);
    default:
      return a.type().scalar == Scalar::F32 ? Functions<float>::compute(math, a)
                                            : Functions<double>::compute(math, a);
  }
}

std::optional<Value> power(Value base, double exponent) {
  constexpr double kLargest = 16;  // Each product adds half an ulp.
  const double size = std::abs(exponent);
  if (size > kLargest || 2 * size != std::floor(2 * size)) return std::nullopt;
  // The reciprocal comes first, or a product could overflow where the result is a denormal.
  Value factor = exponent < 0 ? base.like(1) / base : base;
  std::optional<Value> result;
  if (size != std::floor(size)) {
    // Such a power drops the sign of an infinity and of a zero, which a root doesn't.
    const Value is_infinite = equal(abs(base), base.like(INFINITY));
    factor = select(is_infinite | equal(base, base.like(0)), abs(factor), factor);
    result = apply(Op::Sqrt, {factor});
  }
  for (auto left = static_cast<int>(size); left > 0; left /= 2) {
    if (left % 2 == 1) result = result ? *result * factor : factor;
    if (left > 1) factor = factor * factor;
  }
  return result ? *result : base.like(1);
}

}  // namespace anf::kernels::ir
