// Which devices have kernels of ours, and who makes them.
#pragma once

#include <set>

#include "ir/graph.h"
#include "kernels/cuda/module.h"
#include "runtime/bytecode.h"

namespace anf::vm {

// TORCH_ANF_CUDA_FUSION=0 leaves only the CPU.
bool has_kernels(Device device);

// If not, the CPU's element-wise operators are left to ATen.
bool runs_generated_code(const Graph* graph);

// The CUDA kernels of one program.
class DeviceCode {
 public:
  // The module for what is to run on this device. It is null for the CPU, unless CudaSources is
  // listening.
  kernels::cuda::Module* module_for(Device device);

  // Gives work on a CUDA device its `make`. The CPU's is left for row blocks to take what they
  // want.
  void prepare(Recipe& recipe, Device device);

  // Throws kernels::cuda::Unavailable if the device's libraries can't make the kernels.
  void load();

 private:
  kernels::cuda::Module module_;
};

// Lets CUDA code be checked on a machine with no device. While one lives, it is given the source of
// each program that this thread lowers, with the CPU's work written for CUDA too. Nothing is
// loaded.
class CudaSources {
 public:
  CudaSources();
  CudaSources(const CudaSources&) = delete;
  CudaSources& operator=(const CudaSources&) = delete;
  ~CudaSources();

  std::set<std::string> files;

 private:
  CudaSources* outer_;
};

}  // namespace anf::vm
