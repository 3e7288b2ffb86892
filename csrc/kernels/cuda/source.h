// The CUDA source of a region. It includes no header, and has its sizes and strides written in.
#pragma once

#include <string>

#include "kernels/cuda/passes.h"

namespace anf::kernels::cuda {

struct Launch {
  std::string function;
  int64_t blocks = 1;  // Of kBlockThreads each.
};

// Every function takes the region's inputs, its outputs, and then the scratch memory. An input that
// is on the host is passed by value.
struct Source {
  std::string text;
  std::vector<Launch> launches;  // In order, on one stream.
  int64_t scratch_bytes = 0;
};

Source generate(const Region& region);

}  // namespace anf::kernels::cuda
