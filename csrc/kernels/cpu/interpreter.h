// Runs a function of the kernel IR that has no machine code yet. It gives the same bits, so when
// the machine code is made changes no result.
#pragma once

#include "kernels/ir/function.h"

namespace anf::kernels::cpu {

// Returns its status.
int interpret(const ir::Function& function, void* const* arguments);

}  // namespace anf::kernels::cpu
