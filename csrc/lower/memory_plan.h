// When registers are cleared, and where small values live.
#pragma once

#include "runtime/bytecode.h"

namespace anf::vm {

// A larger value gets a tensor, which is freed as soon as it is dead, rather than kept for reuse.
inline constexpr int64_t kMaxWorkspaceValue = 128 << 10;

// Marks each register's last use. Then moves into the workspace every small value that only
// kernels touch and that no call outlives. Returns the bytes of workspace needed.
int64_t plan_memory(Code& code);

}  // namespace anf::vm
