#include "ops/number.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace anf {
namespace {

using Operands = std::span<const Value>;

double real(const Value& value) {
  if (const auto number = value.number()) return *number;
  throw std::invalid_argument(value.str() + " is not a real number");
}

int64_t integer(const Value& value) {
  return value.is<int64_t>() ? *value.as<int64_t>() : static_cast<int64_t>(real(value));
}

bool any_float(Operands x) { return std::ranges::any_of(x, &Value::is<double>); }

int64_t narrow(__int128 wide) {
  if (wide != static_cast<int64_t>(wide)) throw NumberLimit("an int of over 64 bits");
  return static_cast<int64_t>(wide);
}

template <typename Function>
Value arithmetic(Operands x) {
  if (any_float(x)) return Function()(real(x[0]), real(x[1]));
  return narrow(Function()(__int128{integer(x[0])}, __int128{integer(x[1])}));
}

// A large int and a float that round to one double may still differ, so they compare as ints.
template <typename Function>
Value compare(Operands x) {
  if (!any_float(x)) return Function()(integer(x[0]), integer(x[1]));
  const bool has_int = !x[0].is<double>() || !x[1].is<double>();
  if (!has_int || real(x[0]) != real(x[1])) return Function()(real(x[0]), real(x[1]));
  const auto whole = [](const Value& value) {
    return value.is<double>() ? static_cast<__int128>(real(value)) : __int128{integer(value)};
  };
  return Function()(whole(x[0]), whole(x[1]));
}

template <typename Function>
Value bitwise(Operands x) {
  const int64_t bits = Function()(integer(x[0]), integer(x[1]));
  return x[0].is<bool>() && x[1].is<bool>() ? Value(bits != 0) : Value(bits);
}

double divisor(const Value& value) {
  if (real(value) == 0) throw ZeroDivisionError("division by zero");
  return real(value);
}

// Python rounds the exact quotient of two ints, which doubles give only if they hold both.
Value divide(Operands x) {
  const auto is_large = [](const Value& value) { return std::abs(real(value)) >= 0x1p53; };
  if (!any_float(x) && std::ranges::any_of(x, is_large)) {
    throw NumberLimit("a quotient of ints of over 53 bits");
  }
  return real(x[0]) / divisor(x[1]);
}

// The remainder takes the divisor's sign.
Value mod(Operands x) {
  const double by = divisor(x[1]);
  if (any_float(x)) {
    const double rest = std::fmod(real(x[0]), by);
    if (rest == 0) return std::copysign(0.0, by);
    return (rest < 0) != (by < 0) ? rest + by : rest;
  }
  const int64_t rest = narrow(__int128{integer(x[0])} % integer(x[1]));
  return rest != 0 && (rest < 0) != (by < 0) ? rest + integer(x[1]) : rest;
}

Value floor_divide(Operands x) {
  const Value rest = mod(x);
  if (!any_float(x)) return narrow((__int128{integer(x[0])} - integer(rest)) / integer(x[1]));
  const double a = real(x[0]);
  const double b = real(x[1]);
  const double beyond = std::fmod(a, b);
  const double quotient = (a - beyond) / b - (beyond != 0 && (beyond < 0) != (b < 0) ? 1 : 0);
  if (quotient == 0) return std::copysign(0.0, a / b);
  const double whole = std::floor(quotient);
  return quotient - whole > 0.5 ? whole + 1 : whole;
}

Value power(Operands x) {
  if (real(x[1]) < 0) divisor(x[0]);
  if (any_float(x) || real(x[1]) < 0) {
    if (real(x[0]) < 0 && std::isfinite(real(x[1])) && real(x[1]) != std::floor(real(x[1]))) {
      throw NumberLimit("a fractional power of a negative number");
    }
    const double result = std::pow(real(x[0]), real(x[1]));
    if (std::isinf(result) && std::isfinite(real(x[0])) && std::isfinite(real(x[1]))) {
      throw std::overflow_error("a power is too large for a float");
    }
    return result;
  }
  int64_t result = 1;
  int64_t base = integer(x[0]);
  for (int64_t exponent = integer(x[1]); exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = narrow(__int128{result} * base);
    if (exponent > 1) base = narrow(__int128{base} * base);
  }
  return result;
}

Value to_int(const Value& value, double (*rounding)(double)) {
  if (!value.is<double>()) return integer(value);
  const double whole = rounding(real(value));
  if (std::isnan(whole)) throw std::domain_error("cannot convert float NaN to integer");
  if (std::isinf(whole)) throw std::overflow_error("cannot convert float infinity to integer");
  if (std::abs(whole) >= 0x1p63) throw NumberLimit("an int of over 64 bits");
  return static_cast<int64_t>(whole);
}

Value negate(Operands x) {
  return any_float(x) ? Value(-real(x[0])) : Value(narrow(-__int128{integer(x[0])}));
}

Value absolute(Operands x) {
  if (any_float(x)) return std::abs(real(x[0]));
  return integer(x[0]) < 0 ? negate(x) : Value(integer(x[0]));
}

// As in Python's `math`, only NaN gives NaN, and only an infinity gives an infinity.
template <double (*function)(double)>
Value math(Operands x) {
  const double result = function(real(x[0]));
  if (std::isfinite(result) || std::isnan(real(x[0]))) return result;
  if (std::isinf(result) && std::isinf(real(x[0]))) return result;
  if (std::isinf(result) && std::abs(real(x[0])) > 1) throw std::overflow_error("math range error");
  throw std::domain_error("math domain error");
}

constexpr auto kFunctions = std::to_array<NumberFunction>({
    {"num.add", 2, arithmetic<std::plus<>>, [](double a, double b) { return a + b; }},
    {"num.sub", 2, arithmetic<std::minus<>>, [](double a, double b) { return a - b; }},
    {"num.mul", 2, arithmetic<std::multiplies<>>, [](double a, double b) { return a * b; }},
    {"num.div", 2, divide, [](double a, double b) { return a / b; }},
    {"num.floordiv", 2, floor_divide},
    {"num.mod", 2, mod},
    {"num.pow", 2, power, [](double a, double b) { return std::pow(a, b); }},
    {"num.min", 2, [](Operands x) { return compare<std::greater<>>(x) == true ? x[1] : x[0]; }},
    {"num.max", 2, [](Operands x) { return compare<std::less<>>(x) == true ? x[1] : x[0]; }},
    {"num.lt", 2, compare<std::less<>>},
    {"num.le", 2, compare<std::less_equal<>>},
    {"num.eq", 2, compare<std::equal_to<>>},
    {"num.ne", 2, compare<std::not_equal_to<>>},
    {"num.and", 2, bitwise<std::bit_and<>>},
    {"num.or", 2, bitwise<std::bit_or<>>},
    {"num.neg", 1, negate, [](double a, double) { return -a; }},
    {"num.not", 1, [](Operands x) -> Value { return real(x[0]) == 0; }},
    {"num.abs", 1, absolute},
    {"num.int", 1, [](Operands x) { return to_int(x[0], std::trunc); }},
    {"num.float", 1, [](Operands x) -> Value { return real(x[0]); }},
    {"num.floor", 1, [](Operands x) { return to_int(x[0], std::floor); }},
    {"num.ceil", 1, [](Operands x) { return to_int(x[0], std::ceil); }},
    {"num.round", 1, [](Operands x) { return to_int(x[0], std::nearbyint); }},
    {"num.sqrt", 1, math<std::sqrt>},
    {"num.exp", 1, math<std::exp>},
    {"num.log", 1, math<std::log>},
    {"num.log2", 1, math<std::log2>},
    {"num.log10", 1, math<std::log10>},
    {"num.log1p", 1, math<std::log1p>},
    {"num.sin", 1, math<std::sin>},
    {"num.cos", 1, math<std::cos>},
    {"num.tan", 1, math<std::tan>},
    {"num.asin", 1, math<std::asin>},
    {"num.acos", 1, math<std::acos>},
    {"num.atan", 1, math<std::atan>},
    {"num.sinh", 1, math<std::sinh>},
    {"num.cosh", 1, math<std::cosh>},
    {"num.tanh", 1, math<std::tanh>},
    {"num.erf", 1, math<std::erf>},
    {"num.where", 3, [](Operands x) { return real(x[0]) != 0 ? x[1] : x[2]; }},
});

// Arithmetic on sizes stays a size, and a comparison that can be proved is a constant.
std::optional<Type> infer_on_sizes(std::string_view name, const Size& a, const Size& b) {
  if (a.is_unknown() || b.is_unknown() || !(a.is_symbolic() || b.is_symbolic())) return {};
  if (name == "num.add") return Type::of_size(a + b);
  if (name == "num.sub") return Type::of_size(a - b);
  if (name == "num.mul") return Type::of_size(a * b);
  if (name == "num.neg") return Type::of_size(a * -1);
  if (name == "num.int") return Type::of_size(a);
  if (name == "num.min") return Type::of_size(minimum(a, b));
  if (name == "num.max") return Type::of_size(maximum(a, b));
  if (name == "num.floordiv") return Type::of_size(floor_divide(a, b));
  if (name == "num.mod") return Type::of_size(a - b * floor_divide(a, b));
  if (name == "num.pow" && b == 2) return Type::of_size(a * a);
  const auto decided = [](bool holds, bool fails) {
    return holds || fails ? std::optional(Type::of(holds)) : std::nullopt;
  };
  const bool is_less = b.is_at_least(a + 1);
  const bool is_more = a.is_at_least(b + 1);
  if (name == "num.lt") return decided(is_less, a.is_at_least(b));
  if (name == "num.le") return decided(b.is_at_least(a), is_more);
  if (name == "num.eq") return decided(a == b, is_less || is_more);
  return name == "num.ne" ? decided(is_less || is_more, a == b) : std::nullopt;
}

}  // namespace

std::span<const NumberFunction> number_functions() { return kFunctions; }

const NumberFunction& number_function(std::string_view name) {
  return *std::ranges::find(kFunctions, name,
                            [](const auto& f) { return std::string_view(f.name); });
}

// The result's kind is found by trying the function on samples of each unknown operand.
Type infer_number(const NumberFunction& function, std::span<const Type> operands) {
  if (auto type = infer_on_sizes(function.name, operands.front().size(), operands.back().size())) {
    return *type;
  }
  std::vector<Value> samples(operands.size());
  const auto known = std::ranges::count_if(operands, [](const Type& t) { return t.constant(); });
  Type result = Kind::Never;
  for (unsigned choice = 0; choice < 1U << operands.size(); ++choice) {
    for (size_t i = 0; i < operands.size(); ++i) {
      const Type& type = operands[i];
      const int64_t sample = (choice >> i & 1U) ? 1 : -static_cast<int64_t>(i);
      if (!type.is_number() || type.is(Kind::Complex)) return Kind::Any;
      samples[i] = type.constant()       ? *type.constant()
                   : type.is(Kind::Bool) ? Value(sample == 1)
                   : type.is(Kind::Int)  ? Value(sample)
                                         : Value(static_cast<double>(sample));
    }
    try {
      const Type type = Type::of(function.evaluate(samples));
      if (known == std::ssize(operands)) return type;
      result = result.join(type.kind());
    } catch (const std::exception&) {
      continue;  // The VM raises it, if the call is ever reached.
    }
  }
  return result.is(Kind::Never) ? Kind::Any : result;
}

}  // namespace anf
