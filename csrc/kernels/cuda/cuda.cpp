#include "kernels/cuda/cuda.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/VirtualGuardImpl.h>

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

class DeviceKernel final : public Kernel {
 public:
  DeviceKernel(const Region& region, c10::Device device, std::shared_ptr<const Module> module,
               int64_t scratch_bytes)
      : device_(device), module_(std::move(module)), scratch_bytes_(scratch_bytes) {
    for (const Access& input : region.inputs) is_by_value_.push_back(input.is_on_host);
    is_by_value_.resize(region.inputs.size() + region.outputs.size());
  }

  void run(void* const* pointers) const override {
    // The allocator orders reuse by stream, so this may be freed while the kernels still run.
    at::Tensor scratch;
    void* scratch_pointer = nullptr;
    if (scratch_bytes_ > 0) {
      scratch = at::empty_strided({scratch_bytes_}, {1}, at::device(device_).dtype(at::kByte));
      scratch_pointer = scratch.mutable_data_ptr();
    }
    c10::SmallVector<void*, 32> values(pointers, pointers + is_by_value_.size());
    c10::SmallVector<void*, 32> arguments;
    for (size_t i = 0; i < values.size(); ++i) {
      arguments.push_back(is_by_value_[i] ? values[i] : static_cast<void*>(&values[i]));
    }
    arguments.push_back(static_cast<void*>(&scratch_pointer));
    module_->run(current_stream(device_), arguments.data());
  }

 private:
  c10::Device device_;
  std::shared_ptr<const Module> module_;
  int64_t scratch_bytes_;
  std::vector<bool> is_by_value_;
};

}  // namespace

Compiler& Compiler::installed() {
  // Never freed, since a static plan may hold a kernel.
  static auto* compiler = new Compiler(open_nvrtc(), open_library({"libcuda.so.1"}));
  return *compiler;
}

std::unique_ptr<const Kernel> Compiler::prepare(const Region& region, c10::Device device) {
  const Source source = generate(region);
  auto module = load(source, device.index());
  try {
    current_stream(device);  // It fails now if it ever will, while ATen can still take over.
  } catch (const c10::Error& error) {
    throw Unavailable(error.what_without_backtrace());
  }
  return std::make_unique<DeviceKernel>(region, device, std::move(module), source.scratch_bytes);
}

std::shared_ptr<const Module> Compiler::load(const Source& source, int ordinal) {
  const std::scoped_lock lock(mutex_);
  if (auto known = modules_[{ordinal, source.text}].lock()) return known;
  std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
  const std::string code = nvrtc_.compile(source.text, driver_.architecture(ordinal));
  auto module = std::make_shared<const Module>(driver_, ordinal, code, source.launches);
  modules_[{ordinal, source.text}] = module;
  return module;
}

}  // namespace anf::kernels::cuda
