// Regions, as functions of the kernel IR.
#pragma once

#include "kernels/cpu/procedures.h"
#include "kernels/region.h"

namespace anf::kernels::cpu {

// Large work uses ATen's threads. The procedures must outlast the kernels.
KernelMaker prepare(SymbolicRegion region, Procedures& procedures);

// A kernel that is always interpreted.
std::unique_ptr<const Kernel> prepare(const Region& region);

// Stands in a region's shape for a count that each call is told: that of its share of some rows.
Size share_of_rows(int64_t likely);

// Roughly the time that one thread takes, for the likely sizes.
double estimate_cycles(const SymbolicRegion& region);

// A function for one thread. Its arguments are the pointers, the value of share_of_rows, and the
// values of the sizes that it puts in `sizes`. The outputs that are `totals` are doubles, whatever
// the region says, and are added to.
ir::Function write_function(const SymbolicRegion& region, const std::vector<bool>& totals,
                            Shape& sizes);

}  // namespace anf::kernels::cpu
