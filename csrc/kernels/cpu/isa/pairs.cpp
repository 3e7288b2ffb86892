// The routines that do two steps of arithmetic in one pass. Each step is still rounded.
#include "kernels/cpu/isa/map.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

template <class T, class First>
Routine routine_after(First /*first*/, Pair pair, UniformMask uniform) {
  using V = Vector<T>;
  if (pair.second == Math::Add) {
    return ternary<T>([](V a, V b, V c) { return First{}(a, b) + c; }, uniform);
  }
  if (pair.second == Math::Mul) {
    return ternary<T>([](V a, V b, V c) { return First{}(a, b) * c; }, uniform);
  }
  if (pair.swapped) return ternary<T>([](V a, V b, V c) { return c - First{}(a, b); }, uniform);
  return ternary<T>([](V a, V b, V c) { return First{}(a, b) - c; }, uniform);
}

template <class T>
Routine pair_routine_for(Pair pair, UniformMask uniform) {
  using V = Vector<T>;
  if (pair.first == Math::Add)
    return routine_after<T>([](V a, V b) { return a + b; }, pair, uniform);
  if (pair.first == Math::Sub)
    return routine_after<T>([](V a, V b) { return a - b; }, pair, uniform);
  return routine_after<T>([](V a, V b) { return a * b; }, pair, uniform);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
Routine pair_routine(Element compute, Pair pair, UniformMask uniform) {
  return compute == Element::F32 ? CPU_CAPABILITY::pair_routine_for<float>(pair, uniform)
                                 : CPU_CAPABILITY::pair_routine_for<double>(pair, uniform);
}

template Routine pair_routine<CPU_CAPABILITY::kIsa>(Element, Pair, UniformMask);

}  // namespace anf::kernels::cpu
