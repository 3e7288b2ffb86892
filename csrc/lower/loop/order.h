// The order in which a body's calls are written.
//
// A nest must end before anything outside it can read one of its results. So calls that would end
// it wait until no other call can join it, and a body makes few passes over its memory.
#pragma once

#include "ir/manager.h"

namespace anf::vm::loop {

// Without the tuple of its results.
std::vector<const Node*> order_of_calls(const Manager& manager, const Graph* body);

}  // namespace anf::vm::loop
