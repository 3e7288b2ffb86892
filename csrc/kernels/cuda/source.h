// The kernel IR as CUDA source, which includes no header and has no text of the user's.
#pragma once

#include <span>
#include <string>

#include "kernels/ir/function.h"

namespace anf::kernels::cuda {

inline constexpr int kMostBlockThreads = 256;
inline constexpr int kMostWords = 512;  // Every device takes 4 KB of parameters.

// The parameter and the body of a kernel. The parameter is the function's arguments, passed by
// value as so many 64-bit words, which it must only read. A status other than 0 is a device-side
// assert.
std::string to_cuda(const ir::Function& function, int words);

// One source file, with a kernel for each of these texts from to_cuda.
std::string source_file(std::span<const std::string> kernels);
std::string kernel_name(size_t position);

}  // namespace anf::kernels::cuda
