// A recursive function usually tests some numbers, and leaves the rest to the bodies of a branch.
// Its callers can make that test themselves, so that each call takes one frame and not two.
#pragma once

#include <span>

#include "runtime/bytecode.h"

namespace anf::vm {

// Memory must not have been planned yet, so that each register is written only once.
void test_base_cases_in_callers(std::span<Code> codes);

}  // namespace anf::vm
