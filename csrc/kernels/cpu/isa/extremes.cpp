// The largest or smallest elements along one dimension.
#include <algorithm>

#include "kernels/cpu/isa/simd.h"

namespace anf::kernels::cpu {
namespace CPU_CAPABILITY {
namespace {

template <class T, bool is_largest>
void find_extremes(const Extremes& work, void* const* pointers) {
  // For vectors of any width, and single elements.
  const auto better = [](auto a, auto b) {
    const auto ordered = (is_largest ? b > a : b < a) ? b : a;
    return b != b ? b : ordered;  // NOLINT(misc-redundant-expression): NaN wins.
  };
  const T* in = static_cast<const T*>(pointers[0]);
  T* out = static_cast<T*>(pointers[1]);
  const int64_t length = work.length;
  const int64_t inner = work.inner;
  for (int64_t i = 0; i < work.outer; ++i, in += length * inner, out += inner) {
    if (inner == 1 && length >= kLanes<T>) {
      Vector<T> best = load(in + length - kLanes<T>);
      for (int64_t j = 0; j + kLanes<T> < length; j += kLanes<T>) best = better(best, load(in + j));
      *out = reduce_lanes(best, better);
    } else if (inner == 1) {
      *out = *in;
      for (int64_t j = 1; j < length; ++j) *out = better(*out, in[j]);
    }
    for (int64_t k = 0; inner > 1 && k < inner; k += kLanes<T>) {
      const int64_t lanes = std::min(kLanes<T>, inner - k);
      Vector<T> best = load_first(in + k, lanes);
      for (int64_t j = 1; j < length; ++j)
        best = better(best, load_first(in + j * inner + k, lanes));
      lanes == kLanes<T> ? store(out + k, best) : store_first(out + k, best, lanes);
    }
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <Isa>
ExtremesRoutine extremes_routine(Element element, bool is_largest) {
  using CPU_CAPABILITY::find_extremes;
  if (element == Element::F32) {
    return is_largest ? find_extremes<float, true> : find_extremes<float, false>;
  }
  return is_largest ? find_extremes<double, true> : find_extremes<double, false>;
}

template ExtremesRoutine extremes_routine<CPU_CAPABILITY::kIsa>(Element, bool);

}  // namespace anf::kernels::cpu
