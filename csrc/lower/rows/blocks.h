// Writes a group's members as the stages of one kernel, with the transpositions between them, and
// gives each value its memory.
#pragma once

#include "kernels/cpu/row_blocks.h"
#include "lower/rows/forms.h"

namespace anf::vm::rows {

// For each of a kernel's pointers: its register, and the shift of its uses.
using Operands = std::vector<std::pair<int, Size>>;

kernels::cpu::RowBlocks write_blocks(const std::vector<Member>& members, const Forms& forms,
                                     const Size& rows, int64_t height, const Operands& operands);

}  // namespace anf::vm::rows
