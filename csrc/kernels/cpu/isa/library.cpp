// What the kernel IR leaves to a call, and the one operation that its interpreter can't do quickly
// without this instruction set.
#include <ATen/cpu/vec/vec.h>

#include "kernels/cpu/isa/functions.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

template <class T, auto function>
void by_aten(void* a, const void* b, int64_t count) {
  using V = at::vec::Vectorized<T>;
  for (int64_t i = 0; i < count; i += V::size()) {
    const int64_t lanes = std::min<int64_t>(V::size(), count - i);
    T* const first = static_cast<T*>(a) + i;
    const V x = V::loadu(first, lanes);
    if constexpr (std::is_invocable_v<decltype(function), V>) {
      std::invoke(function, x).store(first);
    } else {
      std::invoke(function, x, V::loadu(static_cast<const T*>(b) + i, lanes)).store(first);
    }
  }
}

// The baseline's member is a template, so it has no one address.
template <class V>
V log2_of(const V& x) {
  return x.log2();
}

// An angle that is too large to reduce in floats is still small among doubles.
template <class T, bool is_cosine>
void of_large_angles(void* a, const void*, int64_t count) {
  constexpr int64_t kCount = kLanes<double>;
  constexpr double kLargest = kIsa == Isa::Default ? -1 : Constants<double>::kLargestAngle;
  using Stored = Vector<T, kCount * sizeof(T)>;
  for (int64_t i = 0; i < count; i += kCount) {
    T* const angles = static_cast<T*>(a) + i;
    Stored stored;
    std::memcpy(&stored, angles, sizeof stored);
    const Doubles x = __builtin_convertvector(stored, Doubles);
    stored = __builtin_convertvector(sine_or_cosine<is_cosine>(x), Stored);
    std::memcpy(angles, &stored, sizeof stored);
    if (!has_any(abs(x) > kLargest)) continue;
    for (int64_t lane = 0; lane < std::min(kCount, count - i); ++lane) {
      if (std::abs(x[lane]) > kLargest)
        angles[lane] = static_cast<T>(is_cosine ? std::cos(x[lane]) : std::sin(x[lane]));
    }
  }
}

template <class T>
ir::LibraryFunction library_function(Math math) {
  using V = at::vec::Vectorized<T>;
  // clang-format off
  switch (math) {
    case Math::Sin: return of_large_angles<T, false>;
    case Math::Cos: return of_large_angles<T, true>;
    case Math::Erf: return by_aten<T, &V::erf>;
    case Math::Tan: return by_aten<T, &V::tan>;
    case Math::Asin: return by_aten<T, &V::asin>;
    case Math::Acos: return by_aten<T, &V::acos>;
    case Math::Atan: return by_aten<T, &V::atan>;
    case Math::Sinh: return by_aten<T, &V::sinh>;
    case Math::Cosh: return by_aten<T, &V::cosh>;
    case Math::Atanh: return by_aten<T, &V::atanh>;
    case Math::Exp2: return by_aten<T, &V::exp2>;
    case Math::Log2: return by_aten<T, log2_of<V>>;
    case Math::Log10: return by_aten<T, &V::log10>;
    case Math::Erfc: return by_aten<T, &V::erfc>;
    case Math::Lgamma: return by_aten<T, &V::lgamma>;
    case Math::Atan2: return by_aten<T, &V::atan2>;
    case Math::Hypot: return by_aten<T, &V::hypot>;
    case Math::Fmod: return by_aten<T, &V::fmod>;
    default: return by_aten<T, &V::pow>;
  }
  // clang-format on
}

template <class T>
void fuse_each(int count, T* out, const void* a, const void* b, const void* c) {
  const auto typed = [](const void* x) { return static_cast<const T*>(x); };
#pragma omp simd
  for (int i = 0; i < count; ++i) out[i] = std::fma(typed(a)[i], typed(b)[i], typed(c)[i]);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
ir::LibraryFunction library_routine(Math math, ir::Scalar scalar) {
  return scalar == ir::Scalar::F32 ? CPU_CAPABILITY::library_function<float>(math)
                                   : CPU_CAPABILITY::library_function<double>(math);
}

template <Isa>
void fuse_multiply_adds(ir::Type type, void* out, const void* a, const void* b, const void* c) {
  type.scalar == ir::Scalar::F32
      ? CPU_CAPABILITY::fuse_each(type.lanes, static_cast<float*>(out), a, b, c)
      : CPU_CAPABILITY::fuse_each(type.lanes, static_cast<double*>(out), a, b, c);
}

template ir::LibraryFunction library_routine<CPU_CAPABILITY::kIsa>(Math, ir::Scalar);
template void fuse_multiply_adds<CPU_CAPABILITY::kIsa>(ir::Type, void*, const void*, const void*,
                                                       const void*);

}  // namespace anf::kernels::cpu
