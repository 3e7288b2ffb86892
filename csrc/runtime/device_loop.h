// A loop as one launch on a device, where each lane is a thread.
//
// No number of such a loop depends on an element. So the host first runs the loop's numbers alone.
// That gives the count of trips, the sizes of the lists and which gradients will be there, and
// finds any bad index, all before the launch and with no wait after it.
#pragma once

#include "kernels/cuda/module.h"
#include "runtime/native_run.h"

namespace anf::vm {

// Both functions take a NativeLoop's words, and make as many trips as their fuel. A carry's `word`
// points to its first value, and its `spare` to where the kernel leaves the last. For a sum over
// the lanes that is each thread's term, as [element, lane].
struct DeviceLoop {
  static constexpr int kBlockThreads = 64;  // Few, so that few lanes still spread over the device.

  Size lanes = 1;
  kernels::ir::Function control;  // For the host. NativeLoop::code has it, where LLVM can run.
  std::shared_ptr<const kernels::cuda::Entry> kernel;
  kernels::KernelMaker add_up;  // From the terms of each element of those sums, to the elements.
  int trips = -1;               // The word in which `control` counts.
  int writes = -1;              // The word that tells it to put numbers and presences in lists.
  std::vector<int> strides;     // For each carry, the first word for its first value's strides.
};

// As run_native.
bool run_on_device(const NativeLoop& loop, std::span<Register> operands,
                   const NativeContext& context);

}  // namespace anf::vm
