// The instructions of the raw tier.
#pragma once

#include "runtime/bytecode.h"
#include "runtime/slot.h"

namespace anf::vm {

void run_raw(const Instruction& instruction, Slot* registers, const Workspace& memory);

// The instruction's view of `base`, which has its base layout.
Slot take_view(const Instruction& instruction, Slot base);

// base.select(dim, index) in the instruction's layout, or None if that is left to ATen.
Slot take_select(const Instruction& instruction, Slot& base, int64_t dim, int64_t index);

}  // namespace anf::vm
