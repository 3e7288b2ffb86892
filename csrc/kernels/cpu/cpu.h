// The CPU's kernels that are not generated. They are built ahead of time for each instruction set,
// and follow ATen's choice among those, so ATEN_CPU_CAPABILITY forces one. Large work uses ATen's
// threads.
#pragma once

#include <memory>

#include "kernels/region.h"

namespace anf::kernels::cpu {

// Pointers: left, right, addend (null without one), out.
std::unique_ptr<const Kernel> prepare(const Product& product);

std::unique_ptr<const Kernel> prepare(const Rows& rows);
std::unique_ptr<const Kernel> prepare(const Attention& attention);

// These two run on one thread.
std::unique_ptr<const Kernel> prepare(const Extremes& extremes);
std::unique_ptr<const Kernel> prepare(const Concat& concat);

}  // namespace anf::kernels::cpu
