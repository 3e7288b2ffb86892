// The instructions of the raw tier.
#pragma once

#include "runtime/bytecode.h"
#include "runtime/slot.h"

namespace anf::vm {

void run_raw(const Launch& launch, Slot* registers, const Workspace& memory);

// A view of `base`, which has a layout, from `offset` bytes on.
Slot take_view(Slot base, const Layout& layout, int64_t offset);

// base.select(dim, index) in this layout, or None if that is left to ATen.
Slot take_select(Slot& base, int64_t dim, int64_t index, const Layout& layout, Need need);

// The same for a slice whose step is 1.
Slot take_slice(Slot& base, int64_t dim, int64_t start, int64_t end, const Layout& layout,
                Need need);

}  // namespace anf::vm
