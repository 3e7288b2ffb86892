// Kernels for CUDA devices, each written in the kernel IR with its sizes as arguments.
//
// A kernel can run once its module has been loaded. It goes to the device's current stream, and
// never waits for that. Any scratch memory comes from PyTorch's allocator. No output may share its
// memory with an input.
#pragma once

#include "kernels/cuda/module.h"
#include "kernels/region.h"

namespace anf::kernels::cuda {

// It uses no atomic, so a result has the same bits in every run.
KernelMaker prepare(const SymbolicRegion& region, c10::Device device, Module& module);

// A bad index is a device-side assert. A scatter-add uses atomics or, whenever deterministic
// algorithms are asked for, ATen's operator.
KernelMaker prepare(const Indexed& work, c10::Device device, Module& module);

// Elements have 2, 4 or 8 bytes. Each part is a slice of a contiguous result, and none adds.
KernelMaker prepare(const SymbolicConcat& concat, c10::Device device, Module& module);

}  // namespace anf::kernels::cuda
