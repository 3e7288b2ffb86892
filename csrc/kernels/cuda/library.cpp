#include "kernels/cuda/library.h"

#include <dlfcn.h>

namespace anf::kernels::cuda {

Library open_library(const std::vector<std::string>& candidates) {
  for (const std::string& file : candidates) {
    if (void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) {
      return [handle](const char* name) { return dlsym(handle, name); };
    }
  }
  throw Unavailable(candidates.front() + " can't be loaded");
}

}  // namespace anf::kernels::cuda
