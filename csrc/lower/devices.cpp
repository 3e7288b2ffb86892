#include "lower/devices.h"

#include <cstdlib>
#include <utility>

#include "kernels/cuda/cuda.h"
#include "ops/host.h"

namespace anf::vm {
namespace {

thread_local CudaSources* listener = nullptr;

}  // namespace

bool has_kernels(Device device) {
  // With no index it is whichever device is current when the program runs.
  if (!device.is_cuda() || !device.has_index()) return device.is_cpu();
  const char* setting = std::getenv("TORCH_ANF_CUDA_FUSION");
  return setting == nullptr || std::string_view(setting) != "0";
}

bool runs_generated_code(const Graph* graph) {
  const std::shared_ptr<Host>& host = graph->module->host();
  return !host || host->runs_generated_code();
}

kernels::cuda::Module* DeviceCode::module_for(Device device) {
  return device.is_cpu() && !listener ? nullptr : &module_;
}

void DeviceCode::prepare(Recipe& recipe, Device device) {
  if (!recipe.work || !module_for(device)) return;
  const auto for_cuda = [&]<class Work>(const Work& work) -> KernelMaker {
    if constexpr (std::is_same_v<Work, kernels::SymbolicProduct>) {
      return nullptr;  // Only the CPU has such work. On CUDA, ATen calls cuBLAS.
    } else {
      return kernels::cuda::prepare(work, device, module_);
    }
  };
  KernelMaker make = std::visit(for_cuda, *recipe.work);
  if (device.is_cpu()) return;
  recipe.make = std::move(make);
  recipe.work = nullptr;
}

void DeviceCode::load() {
  if (!listener) return module_.load();
  if (std::string source = module_.source(); !source.empty())
    listener->files.insert(std::move(source));
}

CudaSources::CudaSources() : outer_(std::exchange(listener, this)) {}

CudaSources::~CudaSources() { listener = outer_; }

}  // namespace anf::vm
