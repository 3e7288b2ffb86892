// The IR's own primitives at run time.
#pragma once

#include "vm/bytecode.h"
#include "vm/values.h"

namespace anf::vm {

// The operands may be moved from.
IValue run_builtin(const Instruction& instruction, const Bytecode& bytecode,
                   std::vector<IValue>& operands);

// A zero among the operands, or in a list of them.
bool has_zero(const std::vector<IValue>& operands);

}  // namespace anf::vm
