#include "lower/loop/numbers.h"

#include <algorithm>
#include <cmath>

#include "kernels/ir/elementary.h"

namespace anf::vm::loop {
namespace {

using ir::Scalar;

void require(ir::Value condition) { condition.builder->require(condition, ir::kGivesUp); }

// Of an int.
void require_within(ir::Value a, int bits) {
  const int64_t bound = int64_t{1} << bits;
  require((a.builder->integer(-bound) < a) & (a < a.builder->integer(bound)));
}

ir::Value as_float(ir::Value a) {
  if (a.type().is_int()) require_within(a, 53);
  return convert(a, Scalar::F64);
}

// Adding 1.5 * 2^52 leaves a small whole number in the low bits.
ir::Value as_int(ir::Value whole) {
  require(ir::compute(Math::Abs, {whole}) < whole.like(0x1p51));
  const ir::Value shift = whole.like(0x1.8p52);
  return bitcast(whole + shift, Scalar::I64) - bitcast(shift, Scalar::I64);
}

std::optional<ir::Value> on_ints(std::string_view name, ir::Value a, ir::Value b) {
  const ir::Value zero = a.like(0);
  if (name == "add" || name == "sub") {
    // It has overflowed if its sign is not one that its terms allow.
    const ir::Value c = name == "add" ? a + b : a - b;
    require(zero <= (name == "add" ? (a ^ c) & (b ^ c) : (a ^ b) & (a ^ c)));
    return c;
  }
  if (name == "neg" || name == "abs") {
    require_within(a, 62);
    return name == "neg" ? -a : select(a < zero, -a, a);
  }
  if (name == "mul") {
    require_within(a, 31);
    require_within(b, 31);
    return a * b;
  }
  if (name == "floordiv" || name == "mod") {
    require(zero < b);
    const ir::Value toward_zero = a / b;
    const ir::Value quotient = select(a < toward_zero * b, toward_zero - a.like(1), toward_zero);
    return name == "mod" ? a - quotient * b : quotient;
  }
  if (name == "and") return a & b;
  if (name == "or") return a | b;
  const bool is_whole = name == "int" || name == "floor" || name == "ceil" || name == "round";
  return is_whole ? std::optional(a) : std::nullopt;
}

std::optional<ir::Value> on_floats(std::string_view name, ir::Value a, ir::Value b) {
  if (name == "float") return a;
  if (name == "int" || name == "floor" || name == "ceil") {
    const ir::Value down = ir::compute(Math::Floor, {a});
    const ir::Value up = ir::compute(Math::Ceil, {a});
    return as_int(name == "int" ? select(a < a.like(0), up, down) : name == "ceil" ? up : down);
  }
  if (name == "div") require(not_equal(b, b.like(0)));
  constexpr std::pair<std::string_view, Math> kArithmetic[] = {
      {"add", Math::Add}, {"sub", Math::Sub}, {"mul", Math::Mul},
      {"div", Math::Div}, {"neg", Math::Neg}, {"abs", Math::Abs}};
  for (const auto& [known, math] : kArithmetic) {
    if (name == known) return ir::compute(math, {a, b});
  }
  // Python raises where these would give an infinity or a NaN.
  constexpr std::pair<std::string_view, Math> kFunctions[] = {
      {"sqrt", Math::Sqrt}, {"exp", Math::Exp}, {"log", Math::Log},   {"log1p", Math::Log1p},
      {"sin", Math::Sin},   {"cos", Math::Cos}, {"tanh", Math::Tanh}, {"pow", Math::Pow}};
  for (const auto& [known, math] : kFunctions) {
    if (name != known) continue;
    const ir::Value y = ir::compute(math, {a, b});
    require(ir::compute(Math::Abs, {y}) < y.like(INFINITY));
    return y;
  }
  return std::nullopt;
}

std::optional<ir::Value> compared(std::string_view name, ir::Value a, ir::Value b) {
  if (name == "lt") return a < b;
  if (name == "le") return a <= b;
  if (name == "eq") return equal(a, b);
  if (name == "ne") return not_equal(a, b);
  if (name == "not") return equal(a, a.like(0));
  if (name == "min") return select(b < a, b, a);
  return name == "max" ? std::optional(select(a < b, b, a)) : std::nullopt;
}

}  // namespace

Kind kind_of_number(const Type& number) {
  if (!number.is_number() || number.is(Kind::Complex) || number.maybe_zero()) {
    throw NoCode("a value of type " + number.str());
  }
  return number.kind();
}

ir::Scalar scalar_of(const Type& number) {
  if (kind_of_number(number) == Kind::Bool) return Scalar::Bool;
  return number.is(Kind::Int) ? Scalar::I64 : Scalar::F64;
}

ir::Value emit_number(std::string_view name, ir::Values x, Scalar result) {
  name.remove_prefix(std::string_view("num.").size());
  if (name == "where" && x[1].type() == x[2].type())
    return select(convert(x[0], Scalar::Bool), x[1], x[2]);
  const bool has_float = std::ranges::any_of(x, [](ir::Value a) { return a.type().is_float(); });
  const bool is_float = has_float || result == Scalar::F64;
  for (ir::Value& a : x) a = is_float ? as_float(a) : convert(a, Scalar::I64);
  std::optional<ir::Value> found = compared(name, x[0], x.back());
  if (!found) found = (is_float ? on_floats : on_ints)(name, x[0], x.back());
  if (!found || (found->type().is_float() && result != Scalar::F64)) {
    throw NoCode(std::string(name) + " of these numbers");
  }
  return convert(*found, result);
}

}  // namespace anf::vm::loop
