#include "lower/devices.h"

#include <cstdlib>
#include <utility>

#include "kernels/cpu/cpu.h"
#include "kernels/cuda/cuda.h"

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

std::unique_ptr<const kernels::Kernel> prepare_region(const kernels::Region& region,
                                                      Device device) {
  if (hook) return hook(region, device);
  if (device.is_cpu()) return kernels::cpu::prepare(region);
  return kernels::cuda::Compiler::installed().prepare(region, device);
}

RegionHook::RegionHook(Prepare prepare) : outer_(std::exchange(hook, std::move(prepare))) {}

RegionHook::~RegionHook() { hook = std::move(outer_); }

}  // namespace anf::vm
