// The IR's own primitives at run time.
#pragma once

#include "runtime/bytecode.h"
#include "runtime/draws.h"

namespace anf::vm {

// The operands may be moved from.
Register run_builtin(const Instruction& instruction, const Bytecode& bytecode,
                     std::span<Register> operands, Draws& draws);

// A zero, or a tuple with one among its items.
bool has_zero(const Register& operand);

}  // namespace anf::vm
