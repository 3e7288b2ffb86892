// Joins kernels over the same rows into one that runs them a block of rows at a time.
#pragma once

#include "runtime/bytecode.h"

namespace anf::vm {

inline constexpr int64_t kLeastRowsInBlocks = 32;

// Whether a chain of products and regions on such matrices would be worth joining.
bool suits_row_blocks(const Type& type);

// It runs before memory is planned.
void group_in_row_blocks(Code& code);

}  // namespace anf::vm
