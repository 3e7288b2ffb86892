// Kernels for CUDA devices. Each region is generated as source and compiled by NVRTC.
#pragma once

#include <c10/core/Device.h>

#include <map>
#include <mutex>

#include "kernels/cuda/driver.h"
#include "kernels/cuda/nvrtc.h"

namespace anf::kernels::cuda {

// It must outlive its kernels.
class Compiler {
 public:
  // On this machine's libraries. Throws Unavailable if it has none.
  static Compiler& installed();

  Compiler(const Library& nvrtc, const Library& driver) : nvrtc_(nvrtc), driver_(driver) {}

  // The kernel runs on the device's current stream, and never waits for it. Its scratch memory
  // comes from PyTorch's allocator. Equal regions share their code. Throws Unavailable.
  std::unique_ptr<const Kernel> prepare(const Region& region, c10::Device device);

 private:
  std::shared_ptr<const Module> load(const Source& source, int ordinal);

  Nvrtc nvrtc_;
  Driver driver_;
  std::mutex mutex_;
  std::map<std::pair<int, std::string>, std::weak_ptr<const Module>> modules_;
};

}  // namespace anf::kernels::cuda
