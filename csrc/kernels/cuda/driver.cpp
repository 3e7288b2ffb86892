#include "kernels/cuda/driver.h"

namespace anf::kernels::cuda {

// A thread may have another device's context, or none if it has yet to call CUDA.
class Driver::InContext {
 public:
  InContext(const Driver& driver, Handle context) : driver_(driver) {
    driver.check(driver.push_context_(context));
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    Handle ours = nullptr;
    driver_.pop_context_(&ours);
  }

 private:
  const Driver& driver_;
};

Driver::Driver(const Library& library) {
  int (*initialise)(unsigned) = nullptr;
  find(library, "cuInit", initialise);
  find(library, "cuGetErrorString", describe_);
  find(library, "cuDeviceGet", get_device_);
  find(library, "cuDeviceGetAttribute", get_attribute_);
  find(library, "cuDevicePrimaryCtxRetain", retain_context_);
  find(library, "cuCtxPushCurrent_v2", push_context_);
  find(library, "cuCtxPopCurrent_v2", pop_context_);
  find(library, "cuModuleLoadData", load_module_);
  find(library, "cuModuleGetFunction", get_function_);
  find(library, "cuLaunchKernel", launch_);
  check(initialise(0));
}

void Driver::check(int status) const {
  if (status == 0) return;
  const char* words = nullptr;
  describe_(status, &words);
  throw Unavailable("CUDA error " + std::to_string(status) + ": " + (words ? words : "unknown"));
}

int Driver::device_of(int ordinal) const {
  int device = 0;
  check(get_device_(&device, ordinal));
  return device;
}

int Driver::architecture(int ordinal) const {
  constexpr int kMajorCapability = 75;
  constexpr int kMinorCapability = 76;
  int major = 0;
  int minor = 0;
  check(get_attribute_(&major, kMajorCapability, device_of(ordinal)));
  check(get_attribute_(&minor, kMinorCapability, device_of(ordinal)));
  return 10 * major + minor;
}

std::vector<Driver::Function> Driver::load(int ordinal, const std::string& code,
                                           std::span<const std::string> names) const {
  Handle context = nullptr;
  // Never released, since PyTorch keeps it until the process ends.
  check(retain_context_(&context, device_of(ordinal)));
  const InContext current(*this, context);
  Handle module = nullptr;
  check(load_module_(&module, code.c_str()));
  std::vector<Function> functions(names.size(), {context});
  for (size_t i = 0; i < names.size(); ++i)
    check(get_function_(&functions[i].handle, module, names[i].c_str()));
  return functions;
}

void Driver::launch(const Function& function, unsigned blocks, unsigned threads, Handle stream,
                    void* parameter) const {
  const InContext current(*this, function.context);
  check(launch_(function.handle, blocks, 1, 1, threads, 1, 1, 0, stream, &parameter, nullptr));
}

}  // namespace anf::kernels::cuda
