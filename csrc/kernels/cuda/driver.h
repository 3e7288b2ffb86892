// The few calls of CUDA's driver that load machine code and launch it.
#pragma once

#include <memory>

#include "kernels/cuda/library.h"
#include "kernels/cuda/source.h"

namespace anf::kernels::cuda {

struct Driver {
  using Handle = void*;

  explicit Driver(const Library& library);

  // Throws Unavailable with the driver's own words, unless the status is success.
  void check(int status) const;
  // Such as 80, for compute capability 8.0.
  int architecture(int ordinal) const;

  int (*describe)(int, const char**);
  int (*get_device)(int*, int);
  int (*get_attribute)(int*, int, int);
  int (*retain_context)(Handle*, int);
  int (*push_context)(Handle);
  int (*pop_context)(Handle*);
  int (*load_module)(Handle*, const void*);
  int (*unload_module)(Handle);
  int (*get_function)(Handle*, Handle, const char*);
  int (*launch)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                Handle, void**, void**);
};

// Machine code on one device, in the context that PyTorch uses there.
class Module {
 public:
  Module(const Driver& driver, int ordinal, const std::string& code,
         const std::vector<Launch>& launches);

  // `arguments` points to the value of each of the functions' parameters.
  void run(Driver::Handle stream, void** arguments) const;

 private:
  const Driver& driver_;
  Driver::Handle context_ = nullptr;
  std::shared_ptr<void> module_;
  std::vector<std::pair<Driver::Handle, unsigned>> launches_;  // Each function, with its blocks.
};

}  // namespace anf::kernels::cuda
