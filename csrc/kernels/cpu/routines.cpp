#include "kernels/cpu/routines.h"

#include <ATen/Version.h>

#include <string>

namespace anf::kernels::cpu {
namespace {

template <Isa isa, class T>
Multipliers<T> multipliers_of() {
  return {multiply_by_panels<isa, T>, multiply_by_dots<isa, T>, multiply_by_strips<isa, T>};
}

template <Isa isa>
Routines routines_of() {
  return {isa,
          library_routine<isa>,
          fuse_multiply_adds<isa>,
          transpose_routine<isa>,
          row_routine<isa>,
          extremes_routine<isa>,
          attention_routine<isa>,
          pick_routine<isa>,
          multipliers_of<isa, float>(),
          multipliers_of<isa, double>()};
}

Routines choose_routines() {
#ifdef __x86_64__
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return routines_of<Isa::Avx512>();
  if (capability == "AVX2") return routines_of<Isa::Avx2>();
#endif
  return routines_of<Isa::Default>();
}

}  // namespace

// With no branch, so that it is vectorised.
bool are_below(const Picks& picks, int64_t end) {
  uint64_t signs = 0;
#pragma omp simd reduction(| : signs)
  for (int64_t i = 0; i < picks.count; ++i) {
    const auto index = static_cast<uint64_t>(picks.indices[i]);
    signs |= index | (static_cast<uint64_t>(end) - 1 - index);
  }
  return static_cast<int64_t>(signs) >= 0;
}

const Routines& routines() {
  static const Routines chosen = choose_routines();
  return chosen;
}

}  // namespace anf::kernels::cpu
