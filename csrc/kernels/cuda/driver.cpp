#include "kernels/cuda/driver.h"

namespace anf::kernels::cuda {
namespace {

// A thread may have another device's context, or none if it has yet to call CUDA. If this fails,
// so does the call that needs it.
class InContext {
 public:
  InContext(const Driver& driver, Driver::Handle context)
      : driver_(driver), is_pushed_(driver.push_context(context) == 0) {}
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    Driver::Handle ours = nullptr;
    if (is_pushed_) driver_.pop_context(&ours);
  }

 private:
  const Driver& driver_;
  bool is_pushed_;
};

int device_of(const Driver& driver, int ordinal) {
  int device = 0;
  driver.check(driver.get_device(&device, ordinal));
  return device;
}

}  // namespace

Driver::Driver(const Library& library) {
  int (*initialise)(unsigned) = nullptr;
  find(library, "cuInit", initialise);
  find(library, "cuGetErrorString", describe);
  find(library, "cuDeviceGet", get_device);
  find(library, "cuDeviceGetAttribute", get_attribute);
  find(library, "cuDevicePrimaryCtxRetain", retain_context);
  find(library, "cuCtxPushCurrent_v2", push_context);
  find(library, "cuCtxPopCurrent_v2", pop_context);
  find(library, "cuModuleLoadData", load_module);
  find(library, "cuModuleUnload", unload_module);
  find(library, "cuModuleGetFunction", get_function);
  find(library, "cuLaunchKernel", launch);
  check(initialise(0));
}

void Driver::check(int status) const {
  if (status == 0) return;
  const char* words = nullptr;
  describe(status, &words);
  throw Unavailable("CUDA error " + std::to_string(status) + ": " + (words ? words : "unknown"));
}

int Driver::architecture(int ordinal) const {
  constexpr int kMajorCapability = 75;
  constexpr int kMinorCapability = 76;
  int major = 0;
  int minor = 0;
  check(get_attribute(&major, kMajorCapability, device_of(*this, ordinal)));
  check(get_attribute(&minor, kMinorCapability, device_of(*this, ordinal)));
  return 10 * major + minor;
}

Module::Module(const Driver& driver, int ordinal, const std::string& code,
               const std::vector<Launch>& launches)
    : driver_(driver) {
  // Never released, since PyTorch keeps it until the process ends.
  driver.check(driver.retain_context(&context_, device_of(driver, ordinal)));
  const InContext current(driver, context_);
  Driver::Handle module = nullptr;
  driver.check(driver.load_module(&module, code.data()));
  module_ = {module, [&driver, context = context_](Driver::Handle dying) {
               const InContext owner(driver, context);
               driver.unload_module(dying);
             }};
  for (const Launch& launch : launches) {
    Driver::Handle& function = launches_.emplace_back(nullptr, launch.blocks).first;
    driver.check(driver.get_function(&function, module, launch.function.c_str()));
  }
}

void Module::run(Driver::Handle stream, void** arguments) const {
  const InContext current(driver_, context_);
  for (const auto& [function, blocks] : launches_) {
    driver_.check(
        driver_.launch(function, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream, arguments, nullptr));
  }
}

}  // namespace anf::kernels::cuda
