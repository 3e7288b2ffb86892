// Kernels for regions whose sizes or strides have symbols.
#pragma once

#include "lower/kernel_call.h"

namespace anf::vm {

// A region's sizes, and the strides of each input and then of each output.
struct RegionGeometry {
  Shape sizes;
  std::vector<Shape> strides;
};

// Gives `work` its kernel. `region` has everything but its geometry.
void make_region_kernel(kernels::Region region, RegionGeometry geometry, Device device,
                        KernelCall& work);

// Gives the kernel the value of `rows` at each run.
KernelMaker with_rows(std::shared_ptr<const kernels::KernelOfRows> kernel, const Size& rows);

}  // namespace anf::vm
