// A loop inside the loop that is being written.
#pragma once

#include "lower/loop/values.h"

namespace anf::vm::loop {

// A list that it grows must start empty, and end as an entry of the outer loop's list.
void emit_inner_loop(Values& values, const Manager& manager, const Node* call);

}  // namespace anf::vm::loop
