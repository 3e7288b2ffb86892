// The routines of the steps that are left to at::vec, and through it to Sleef.
#include <ATen/cpu/vec/vec.h>

#include "kernels/cpu/isa/map.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

// ATen's baseline vectors can be wider than ours.
template <class V, class T = Lane<V>>
at::vec::Vectorized<T> to_aten(V x) {
  static_assert(at::vec::Vectorized<T>::size() >= kLanes<T>);
  T lanes[at::vec::Vectorized<T>::size()] = {};
  store(lanes, x);
  return at::vec::Vectorized<T>::loadu(lanes);
}

template <class T>
Vector<T> from_aten(at::vec::Vectorized<T> x) {
  T lanes[at::vec::Vectorized<T>::size()];
  x.store(lanes);
  return load(lanes);
}

template <class T>
Routine library_routine_for(Math math, UniformMask uniform) {
  using V = Vector<T>;
  switch (math) {
    case Math::Sqrt:
      return unary<T>([](V x) { return from_aten(to_aten(x).sqrt()); });
    case Math::Rsqrt:
      return unary<T>([](V x) { return 1 / from_aten(to_aten(x).sqrt()); });
    case Math::Expm1:
      return unary<T>([](V x) { return from_aten(to_aten(x).expm1()); });
    case Math::Erf:
      return unary<T>([](V x) { return from_aten(to_aten(x).erf()); });
    case Math::Floor:
      return unary<T>([](V x) { return from_aten(to_aten(x).floor()); });
    case Math::Ceil:
      return unary<T>([](V x) { return from_aten(to_aten(x).ceil()); });
    case Math::Pow:
      return binary<T>([](V a, V b) { return from_aten(to_aten(a).pow(to_aten(b))); }, uniform);
    default:
      return nullptr;
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
Routine library_routine(Element compute, Math math, UniformMask uniform) {
  return compute == Element::F32 ? CPU_CAPABILITY::library_routine_for<float>(math, uniform)
                                 : CPU_CAPABILITY::library_routine_for<double>(math, uniform);
}

template Routine library_routine<CPU_CAPABILITY::kIsa>(Element, Math, UniformMask);

}  // namespace anf::kernels::cpu
