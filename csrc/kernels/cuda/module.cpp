#include "kernels/cuda/module.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <optional>

#include "kernels/cuda/nvrtc.h"
#include "kernels/cuda/source.h"

namespace anf::kernels::cuda {
namespace {

// A template, since older releases of PyTorch have no native_handle.
template <class Stream>
void* handle_of(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    throw Unavailable("this PyTorch doesn't give out its streams");
  }
}

void* current_stream(c10::Device device) {
  return handle_of(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

// The libraries, and all that the process has loaded through them.
struct Loader {
  struct OnDevice {
    std::map<std::string, Driver::Function> functions;  // By their text.
    std::optional<std::string> failure;
  };

  // Makes sure that the device has these kernels.
  const OnDevice& load(c10::Device device, std::vector<std::string> kernels) {
    OnDevice& loaded = devices[device.index()];
    std::erase_if(kernels, [&](const std::string& x) { return loaded.functions.contains(x); });
    if (kernels.empty()) return loaded;
    try {
      if (!loaded.failure) compile(device, kernels, loaded);
    } catch (const Unavailable& error) {
      loaded.failure = error.what();
    } catch (const c10::Error& error) {
      loaded.failure = error.what_without_backtrace();
    }
    if (loaded.failure) throw Unavailable(*loaded.failure);
    return loaded;
  }

  void compile(c10::Device device, const std::vector<std::string>& kernels, OnDevice& loaded) {
    if (!driver) driver = std::make_shared<const Driver>(open_library({"libcuda.so.1"}));
    if (!nvrtc) nvrtc.emplace(open_nvrtc());
    current_stream(device);  // It fails now if it ever will, while ATen can still take over.
    std::vector<std::string> names;
    for (size_t i = 0; i < kernels.size(); ++i) names.push_back(kernel_name(i));
    const std::string code =
        nvrtc->compile(source_file(kernels), driver->architecture(device.index()));
    for (size_t i = 0; const Driver::Function& function : driver->load(device.index(), code, names))
      loaded.functions[kernels[i++]] = function;
  }

  std::optional<Nvrtc> nvrtc;
  std::shared_ptr<const Driver> driver;
  std::map<c10::DeviceIndex, OnDevice> devices;
};

std::mutex loader_mutex;

Loader& loader() {
  static auto& instance = *new Loader();  // Never freed, since a thread may compile during exit.
  return instance;
}

}  // namespace

void Entry::launch(int64_t blocks, int threads, std::span<int64_t> words) const {
  TORCH_CHECK(driver_, "a CUDA kernel that was never loaded can't run");
  TORCH_CHECK(blocks <= INT32_MAX, "too many elements for one CUDA kernel");
  if (blocks > 0)
    driver_->launch(function_, blocks, threads, current_stream(device_), words.data());
}

std::shared_ptr<const Entry> Module::add(const ir::Function& function, int words,
                                         c10::Device device) {
  if (words > kMostWords) throw Unavailable("a kernel has too many arguments");
  std::shared_ptr<Entry>& entry = entries_[device.index()][to_cuda(function, words)];
  if (!entry) entry = std::make_shared<Entry>(device);
  return entry;
}

void Module::load() {
  for (const auto& [ordinal, entries] : entries_) {
    std::vector<std::string> kernels;
    for (const auto& [text, entry] : entries) kernels.push_back(text);
    const std::scoped_lock lock(loader_mutex);
    const Loader::OnDevice& loaded = loader().load({c10::kCUDA, ordinal}, std::move(kernels));
    for (const auto& [text, entry] : entries) {
      entry->driver_ = loader().driver;
      entry->function_ = loaded.functions.at(text);
    }
  }
}

std::string Module::source() const {
  std::vector<std::string> kernels;
  for (const auto& [ordinal, entries] : entries_) {
    for (const auto& [text, entry] : entries) kernels.push_back(text);
  }
  return kernels.empty() ? "" : source_file(kernels);
}

void use_libraries(const Library& nvrtc, const Library& driver) {
  const std::scoped_lock lock(loader_mutex);
  loader() = {Nvrtc(nvrtc), std::make_shared<const Driver>(driver)};
}

}  // namespace anf::kernels::cuda
