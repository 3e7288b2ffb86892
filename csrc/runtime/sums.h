// Sums of sensitivities, and the lists that tapes are made of. Each takes its first operand by
// value, and works in that operand's memory if nothing else holds it.
#pragma once

#include <span>

#include "runtime/slot.h"

namespace anf::vm {

Ints integers_in(const Slot& tuple);
at::Tensor zeros_on_cpu(DType dtype, c10::IntArrayRef sizes);

Slot accumulate(Slot a, Slot b);

Slot list_add(Slot list, int64_t index, std::span<Slot> values);
Slot list_stack(const Slot& list, int64_t dim, const Slot& sizes);
Slot list_unbind(Slot whole, int64_t dim);

}  // namespace anf::vm
