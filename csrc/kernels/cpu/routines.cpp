#include "kernels/cpu/routines.h"

#include <ATen/Version.h>

#include <string>

namespace anf::kernels::cpu {
namespace {

template <Isa isa>
Routines routines_of() {
  return {isa,
          step_routine<isa>,
          pair_routine<isa>,
          move_routine<isa>,
          row_routine<isa>,
          {multiply_by_panels<isa, float>, multiply_by_dots<isa, float>},
          {multiply_by_panels<isa, double>, multiply_by_dots<isa, double>}};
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

const Routines& routines() {
  static const Routines chosen = choose_routines();
  return chosen;
}

}  // namespace anf::kernels::cpu
