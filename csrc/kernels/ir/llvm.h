// The kernel IR as LLVM's, which the host turns into machine code.
#pragma once

#include <span>

#include "kernels/ir/function.h"

namespace anf::kernels::ir {

// A module for any target, whose array `@kernels` has an `i32 (ptr)` for each function. It has no
// fast-math flag, and no text of the user's.
std::string to_llvm(std::span<const Function* const> functions, Library library);

}  // namespace anf::kernels::ir
