// Writes the code for one body: a loop's trip, or one side of a branch inside it.
#pragma once

#include "lower/loop/values.h"

namespace anf::vm::loop {

// Gives every call of the body a value. Its parameters must have theirs. `emit_other` is asked
// first about each call, and says whether it has dealt with it.
void emit_calls(Values& values, const Manager& manager,
                const std::function<bool(const Node*)>& emit_other);

}  // namespace anf::vm::loop
