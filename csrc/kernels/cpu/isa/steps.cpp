// The routines of single steps.
#include <cmath>

#include "kernels/cpu/isa/functions.h"
#include "kernels/cpu/isa/map.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

template <class T>
Vector<T> one_where(Bits<Vector<T>> condition) {
  return condition ? splat(T{1}) : Vector<T>{};
}

template <class V>
Bits<V> is_nan(V x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <class T, bool is_cosine>
T exact_sine_or_cosine(T x) {
  return is_cosine ? std::cos(x) : std::sin(x);
}

// Large angles go to the C library one by one, so that no result depends on its neighbours.
template <class T, bool is_cosine>
[[gnu::flatten]] void sine_or_cosine_tile(const Instruction& instruction, char* const* bases) {
  using V = Vector<T>;
  constexpr T kLargest = Constants<T>::kLargestAngle;
  constexpr auto kSmall = [](V x) { return sine_or_cosine<is_cosine>(x); };
  const T* in = locate<T>(instruction.in[0], bases);
  Bits<V> large{};
  for (int64_t i = 0; i < instruction.count; i += kLanes<T>) large |= abs(load(in + i)) > kLargest;
  if (kIsa != Isa::Default && !has_any(large)) {
    map<T, decltype(kSmall), 0, 0>(instruction, bases);
    return;
  }
  T* out = locate<T>(instruction.out, bases);
  for (int64_t i = 0; i < instruction.count; ++i) {
    const T x = in[i];
    const bool is_small = kIsa != Isa::Default && !(std::abs(x) > kLargest);
    out[i] = is_small ? kSmall(splat(x))[0] : exact_sine_or_cosine<T, is_cosine>(x);
  }
}

template <class T>
Routine routine_for(Element compute, Math math, UniformMask uniform) {
  using V = Vector<T>;
  switch (math) {
    case Math::Neg:
      return unary<T>([](V x) { return -x; });
    case Math::Abs:
      return unary<T>([](V x) { return abs(x); });
    case Math::Sign:
      return unary<T>([](V x) { return one_where<T>(x > 0) - one_where<T>(x < 0); });
    case Math::Reciprocal:
      return unary<T>([](V x) { return 1 / x; });
    case Math::Exp:
      return unary<T>([](V x) { return exp(x); });
    case Math::Log:
      return unary<T>([](V x) { return log(x); });
    case Math::Log1p:
      return unary<T>([](V x) { return log1p(x); });
    case Math::Tanh:
      return unary<T>([](V x) { return tanh(x); });
    case Math::Sigmoid:
      return unary<T>([](V x) { return sigmoid(x); });
    case Math::Erf:
      if constexpr (std::is_same_v<T, float>) return unary<T>([](V x) { return erf(x); });
      break;
    case Math::Sin:
      return sine_or_cosine_tile<T, false>;
    case Math::Cos:
      return sine_or_cosine_tile<T, true>;
    case Math::Add:
      return binary<T>([](V a, V b) { return a + b; }, uniform);
    case Math::Sub:
      return binary<T>([](V a, V b) { return a - b; }, uniform);
    case Math::Mul:
      return binary<T>([](V a, V b) { return a * b; }, uniform);
    case Math::Div:
      return binary<T>([](V a, V b) { return a / b; }, uniform);
    case Math::Maximum:
      return binary<T>([](V a, V b) { return is_nan(b) ? b : at_least(a, b); }, uniform);
    case Math::Minimum:
      return binary<T>([](V a, V b) { return is_nan(b) ? b : at_most(a, b); }, uniform);
    case Math::Less:
      return binary<T>([](V a, V b) { return one_where<T>(a < b); }, uniform);
    case Math::LessEqual:
      return binary<T>([](V a, V b) { return one_where<T>(a <= b); }, uniform);
    case Math::Equal:
      return binary<T>([](V a, V b) { return one_where<T>(a == b); }, uniform);
    case Math::NotEqual:
      return binary<T>([](V a, V b) { return one_where<T>(a != b); }, uniform);
    case Math::Where:
      return ternary<T>([](V condition, V a, V b) { return condition != 0 ? a : b; }, uniform);
    default:
      break;
  }
  return library_routine<kIsa>(compute, math, uniform);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
Routine step_routine(Element compute, Math math, UniformMask uniform) {
  return compute == Element::F32 ? CPU_CAPABILITY::routine_for<float>(compute, math, uniform)
                                 : CPU_CAPABILITY::routine_for<double>(compute, math, uniform);
}

template Routine step_routine<CPU_CAPABILITY::kIsa>(Element, Math, UniformMask);

}  // namespace anf::kernels::cpu
