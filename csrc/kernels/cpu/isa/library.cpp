// What the kernel IR leaves to a call, and the one operation that its interpreter can't do quickly
// without this instruction set.
#include <ATen/cpu/vec/vec.h>

#include "kernels/cpu/isa/functions.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

template <class T, Math math>
void by_aten(void* a, const void* b, int64_t count) {
  using V = at::vec::Vectorized<T>;
  for (int64_t i = 0; i < count; i += V::size()) {
    const int64_t lanes = std::min<int64_t>(V::size(), count - i);
    T* const first = static_cast<T*>(a) + i;
    const V x = V::loadu(first, lanes);
    (math == Math::Erf ? x.erf() : x.pow(V::loadu(static_cast<const T*>(b) + i, lanes)))
        .store(first);
  }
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
  if (math == Math::Sin) return of_large_angles<T, false>;
  if (math == Math::Cos) return of_large_angles<T, true>;
  return math == Math::Erf ? by_aten<T, Math::Erf> : by_aten<T, Math::Pow>;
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
