// Joins kernels over the same rows into one, which runs them a block of rows at a time.
#pragma once

#include "runtime/bytecode.h"

namespace anf::vm {

// Whether products that read a matrix of this type are likely to be run in row blocks.
bool suits_row_blocks(const Type& type);

// For code whose memory is not yet planned, in which each register is written once.
void group_in_row_blocks(Code& code);

}  // namespace anf::vm
