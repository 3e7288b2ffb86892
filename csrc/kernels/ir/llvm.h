// The kernel IR as LLVM's, which the host turns into machine code.
#pragma once

#include "kernels/ir/function.h"

namespace anf::kernels::ir {

// A module for any target, which defines `i32 @kernel(ptr)`. It has no fast-math flag, and no text
// of the user's.
std::string to_llvm(const Function& function);

}  // namespace anf::kernels::ir
