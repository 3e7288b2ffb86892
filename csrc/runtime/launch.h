// The instructions of the fused tier.
#pragma once

#include "runtime/bytecode.h"
#include "runtime/register.h"

namespace anf::vm {

void run_launch(const Launch& launch, Register* registers, const Workspace& memory);
// For a kernel that has presences. Its outputs may then be absent too.
void run_with_absent_inputs(const Presences& presences, const Launch& launch, Register* registers,
                            const Workspace& memory);

// A view of `base`, which has a layout, from `offset` bytes on.
Register take_view(Register base, const Layout& layout, int64_t offset);

// base.select(dim, index) in this layout, or None if that is left to ATen.
Register take_select(Register& base, int64_t dim, int64_t index, const Layout& layout, Need need);

// The same for a slice whose step is 1.
Register take_slice(Register& base, int64_t dim, int64_t start, int64_t end, const Layout& layout,
                    Need need);

}  // namespace anf::vm
