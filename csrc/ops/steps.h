// Arithmetic on one element at a time, which the formulas of elementwise.h are written in.
#pragma once

#include <array>
#include <cstdint>

namespace anf {

// Each has the meaning of the ATen operator of that name, NaN and infinities included.
enum class Math : uint8_t {
  // clang-format off
  // No operand.
  Load,      // A kernel's input number operands[0], converted to the type that it computes in
  Constant,  // Step::constant
  // One operand.
  Neg, Abs, Sign, Sqrt, Rsqrt, Reciprocal, Exp, Expm1, Log, Log1p, Tanh, Sigmoid, Erf, Sin, Cos,
  Floor, Ceil, Round,
  Tan, Asin, Acos, Atan, Sinh, Cosh, Atanh, Exp2, Log2, Log10, Erfc, Lgamma,
  // Two operands. Comparisons give 0 or 1.
  Add, Sub, Mul, Div, Pow, Atan2, Hypot, Fmod,
  Maximum, Minimum, Less, LessEqual, Equal, NotEqual,
  // Three operands.
  Where,  // operands[0] != 0 ? operands[1] : operands[2]
  // clang-format on
};

constexpr int arity_of(Math math) {
  if (math <= Math::Constant) return 0;
  return math == Math::Where ? 3 : math >= Math::Add ? 2 : 1;
}

// One operation. Its operands are the positions of earlier steps.
struct Step {
  Math math = Math::Constant;
  std::array<int, 3> operands{};
  double constant = 0;
};

}  // namespace anf
