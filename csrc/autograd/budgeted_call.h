// A call of a plan whose loops may turn out to save too much. See pipeline/loop_memory.h.
#pragma once

#include "autograd/call.h"

namespace anf {

// Nothing if they did. The call has then written nothing and drawn nothing.
std::optional<std::vector<IValue>> call_within_budget(
    const std::shared_ptr<const Compiled>& compiled, const std::vector<IValue>& arguments);

}  // namespace anf
