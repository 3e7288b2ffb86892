// Turns functions of the kernel IR into kernels on a CUDA device.
#pragma once

#include <c10/core/Device.h>

#include <map>
#include <memory>

#include "kernels/cuda/driver.h"
#include "kernels/ir/function.h"

namespace anf::kernels::cuda {

// One kernel. It can be launched, from any thread, once its module has been loaded.
class Entry {
 public:
  explicit Entry(c10::Device device) : device_(device) {}

  c10::Device device() const { return device_; }

  // Queues it on the device's current stream, and never waits. With no blocks, it does nothing.
  void launch(int64_t blocks, int threads, std::span<int64_t> words) const;

 private:
  friend class Module;

  c10::Device device_;
  std::shared_ptr<const Driver> driver_;
  Driver::Function function_;
};

// The kernels of one program. They are compiled together, since NVRTC is slow to start.
class Module {
 public:
  // `words` counts the function's arguments.
  std::shared_ptr<const Entry> add(const ir::Function& function, int words, c10::Device device);

  // Compiles those that the process doesn't have yet. Throws Unavailable. Once NVRTC or the driver
  // has failed for a device, it throws that again, and asks neither.
  void load();

  // The source of all its kernels, or nothing if it has none.
  std::string source() const;

 private:
  std::map<c10::DeviceIndex, std::map<std::string, std::shared_ptr<Entry>>> entries_;  // By text.
};

// For tests. Modules are loaded through these from now on, as if none had been before.
void use_libraries(const Library& nvrtc, const Library& driver);

}  // namespace anf::kernels::cuda
