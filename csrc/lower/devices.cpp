#include "lower/devices.h"

#include <cstdlib>
#include <utility>

#include "kernels/cuda/cuda.h"
#include "ops/host.h"

namespace anf::vm {
namespace {

thread_local RegionHook::Prepare hook;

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

kernels::KernelMaker prepare_elsewhere(const kernels::Region& region, Device device) {
  if (!hook && device.is_cpu()) return nullptr;
  std::shared_ptr<const kernels::Kernel> kernel =
      hook ? hook(region, device) : kernels::cuda::Compiler::installed().prepare(region, device);
  return [kernel = std::move(kernel)](SymbolValues) { return kernel; };
}

RegionHook::RegionHook(Prepare prepare) : outer_(std::exchange(hook, std::move(prepare))) {}

RegionHook::~RegionHook() { hook = std::move(outer_); }

}  // namespace anf::vm
