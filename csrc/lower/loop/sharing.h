// Machine code gives each carry memory of its own. In eager a loop's result may be one of its
// inputs, as after `a, b = b, a`, or share memory with another result, and a caller can tell.
#pragma once

#include "ir/manager.h"
#include "runtime/native_loop.h"

namespace anf::vm::loop {

// Fills in `plan.twins`. Throws NoCode where comparing elements could not reveal the sharing.
void find_sharing(Graph* body, const Manager& manager, NativeLoop& plan);

}  // namespace anf::vm::loop
