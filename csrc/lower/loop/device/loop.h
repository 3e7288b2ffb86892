// Compiles a loop over independent lanes to one launch on a device. docs/cuda.md says which loops
// those are, and runtime/device_loop.h how one is run.
#pragma once

#include "kernels/cuda/module.h"
#include "lower/loop/loop.h"

namespace anf::vm::loop::device {

// That of the first tensor among the body's parameters that isn't on the CPU, or else the CPU.
Device device_of(const Graph* body);

// The body must be typed and finalized, and have all its tensors on one device.
CompiledLoop compile(Graph* body, const Manager& manager, Layouts& layouts,
                     kernels::cuda::Module& module);

}  // namespace anf::vm::loop::device
