// NVRTC, which compiles CUDA source with no toolkit and no device.
#pragma once

#include "kernels/cuda/library.h"

namespace anf::kernels::cuda {

// The one that torch has loaded, or else one on the library path or in a wheel beside torch.
Library open_nvrtc();

class Nvrtc {
 public:
  explicit Nvrtc(const Library& library);

  // Machine code for an architecture such as 80. For one that is newer than this NVRTC it gives
  // PTX, which the driver compiles. Throws Unavailable with the compiler's log.
  std::string compile(const std::string& source, int architecture) const;

 private:
  using Program = struct OpaqueProgram*;

  // The newest that it knows, of those up to this one.
  int nearest_architecture(int architecture) const;

  int (*create_)(Program*, const char*, const char*, int, const char* const*, const char* const*);
  int (*compile_)(Program, int, const char* const*);
  int (*destroy_)(Program*);
  int (*log_size_)(Program, size_t*);
  int (*log_)(Program, char*);
  int (*code_size_)(Program, size_t*);
  int (*code_)(Program, char*);
  int (*ptx_size_)(Program, size_t*);
  int (*ptx_)(Program, char*);
  int (*count_architectures_)(int*);
  int (*list_architectures_)(int*);
  const char* (*describe_)(int);
};

}  // namespace anf::kernels::cuda
