// CUDA on a machine that has none. The "device" has the host's memory, its "NVRTC" builds the
// source with the host's compiler behind a small shim, and its "driver" runs a block's threads as
// fibers. ATen's operators run on the host.
//
// A device's addresses have a tag that only a launch takes off, so the host crashes if it reads
// one. tests/kernels/mock_device.py builds this file as a library, for Python.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cuda/library.h"

namespace anf::testing::mock_cuda {

inline const c10::Device kDevice(c10::kCUDA, 1);

struct State {
  // Settings.
  bool runs_backwards = false;  // Blocks and threads, since a race shows in one order or the other.
  bool runs_last_block = false;    // And no other, for spaces that are too large to run whole.
  bool takes_host_memory = false;  // In a launch.
  std::string failing;             // The name of a function that returns an error.
  int64_t stream = 0;              // The current one.
  int architecture = 86;           // NVRTC knows 80, 86 and 90.

  // What has happened.
  std::vector<std::string> sources;
  std::string target;
  int modules = 0;
  int launches = 0;   // Of generated kernels.
  int operators = 0;  // Of ATen's, other than views and allocations.
  int waits = 0;      // Operators that on a GPU would make the host wait.
  int atomics = 0;
  int asserts = 0;
  int64_t launch_stream = -1;
};

State& state();

// Has the functions of NVRTC and those of the driver.
kernels::cuda::Library library();

// The same memory, as a tensor of the other device.
at::Tensor on_device(const at::Tensor& tensor);
at::Tensor on_host(const at::Tensor& tensor);

}  // namespace anf::testing::mock_cuda
