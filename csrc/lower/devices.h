// Which devices have kernels of ours, and who makes them.
#pragma once

#include <functional>

#include "ir/type.h"
#include "kernels/region.h"

namespace anf::vm {

// TORCH_ANF_CUDA_FUSION=0 leaves only the CPU.
bool has_kernels(Device device);

// Throws kernels::cuda::Unavailable if the device's libraries can't make it.
std::unique_ptr<const kernels::Kernel> prepare_region(const kernels::Region& region, Device device);

// Takes the place of prepare_region on this thread for as long as it lives, so that CUDA code can
// be checked on a machine with no device.
class RegionHook {
 public:
  using Prepare = std::function<decltype(prepare_region)>;

  explicit RegionHook(Prepare prepare);
  RegionHook(const RegionHook&) = delete;
  RegionHook& operator=(const RegionHook&) = delete;
  ~RegionHook();

 private:
  Prepare outer_;
};

}  // namespace anf::vm
