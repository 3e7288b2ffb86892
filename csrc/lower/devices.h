// Which devices have kernels of ours, and who makes them.
#pragma once

#include <functional>

#include "ir/graph.h"
#include "kernels/region.h"

namespace anf::vm {

// TORCH_ANF_CUDA_FUSION=0 leaves only the CPU.
bool has_kernels(Device device);

// If not, the CPU's element-wise operators are left to ATen.
bool runs_generated_code(const Graph* graph);

// Null for the CPU, whose kernels are made once row blocks have taken what they want. Throws
// kernels::cuda::Unavailable if the device's libraries can't make it.
kernels::KernelMaker prepare_elsewhere(const kernels::Region& region, Device device);

// Makes the kernels of all regions of constant sizes on this thread, for as long as it lives, so
// that CUDA code can be checked on a machine with no device.
class RegionHook {
 public:
  using Prepare =
      std::function<std::unique_ptr<const kernels::Kernel>(const kernels::Region&, Device)>;

  explicit RegionHook(Prepare prepare);
  RegionHook(const RegionHook&) = delete;
  RegionHook& operator=(const RegionHook&) = delete;
  ~RegionHook();

 private:
  Prepare outer_;
};

}  // namespace anf::vm
