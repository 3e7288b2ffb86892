// One trip of a loop whose tensors are on a device. Its numbers, and which of its gradients are
// there, depend on no element. So the host can work them out with no wait, and each thread works
// them out again beside its own elements.
#pragma once

#include "ir/manager.h"
#include "lower/loop/device/thread.h"

namespace anf::vm::loop::device {

// Gives the body's results from its parameters. For the host, `thread` is null. Numbers and
// presences go into lists only where `writes` holds.
std::vector<Held> emit_trip(Frame& frame, Graph* body, const Manager& manager, const Thread* thread,
                            ir::Value writes, const std::vector<Held>& parameters);

}  // namespace anf::vm::loop::device
