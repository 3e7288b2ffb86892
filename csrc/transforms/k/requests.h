// The order in which `grad`, `jvp` and vmap's marks are expanded. expand.cpp has the code.
#pragma once

#include "ir/manager.h"
#include "ops/marks.h"

namespace anf {

// Whether a transform has yet to replace it.
inline bool is_request(const Node* call) { return call->calls(Op::Grad) || is_mark(call); }

// The calls that lead to a `grad` or `jvp`, in order, unless another request must go first.
std::optional<Nodes> ready_slice(const Node* request, const Manager& manager);

}  // namespace anf
