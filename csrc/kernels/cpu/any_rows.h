// Work whose count of rows is an argument of each run, and work that turns out to have no elements.
#pragma once

#include <memory>

#include "kernels/region.h"

namespace anf::kernels::cpu {

// For a region whose first size is kAnyRows, or a product with that as its `m` or its `k`.
std::unique_ptr<const KernelOfRows> prepare_for_any_rows(const Work& work);

// The region has a size of 0, so all that it writes is sums of nothing.
std::unique_ptr<const Kernel> prepare_empty(const Region& region);

}  // namespace anf::kernels::cpu
