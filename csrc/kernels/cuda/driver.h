// The few calls of CUDA's driver that load machine code and launch it.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cuda/library.h"

namespace anf::kernels::cuda {

// Its methods throw Unavailable, with the driver's own words.
class Driver {
 public:
  using Handle = void*;

  // A kernel on one device, in the context that PyTorch uses there.
  struct Function {
    Handle context = nullptr;
    Handle handle = nullptr;
  };

  explicit Driver(const Library& library);

  // Such as 80, for compute capability 8.0.
  int architecture(int ordinal) const;

  // The named kernels of some machine code or PTX. They are never unloaded, since a CUDA graph that
  // the user has captured may outlive whatever we know to use them.
  std::vector<Function> load(int ordinal, const std::string& code,
                             std::span<const std::string> names) const;

  // Queues a kernel that has one parameter. Its bytes are copied before this returns.
  void launch(const Function& function, unsigned blocks, unsigned threads, Handle stream,
              void* parameter) const;

 private:
  class InContext;

  void check(int status) const;
  int device_of(int ordinal) const;

  int (*describe_)(int, const char**);
  int (*get_device_)(int*, int);
  int (*get_attribute_)(int*, int, int);
  int (*retain_context_)(Handle*, int);
  int (*push_context_)(Handle);
  int (*pop_context_)(Handle*);
  int (*load_module_)(Handle*, const void*);
  int (*get_function_)(Handle*, Handle, const char*);
  int (*launch_)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                 Handle, void**, void**);
};

}  // namespace anf::kernels::cuda
