#include "autograd/budgeted_call.h"

#include <ATen/Context.h>

namespace anf {
namespace {

// Undefined while a CUDA graph is being captured, when that device's generator refuses to be
// copied.
at::Generator copy_of_generator(at::Generator& generator, Device device) {
  const std::scoped_lock lock(generator.mutex());
  try {
    return generator.clone();
  } catch (const c10::Error&) {
    if (!device.is_cuda()) throw;
    return {};
  }
}

}  // namespace

std::optional<std::vector<IValue>> call_within_budget(
    const std::shared_ptr<const Compiled>& compiled, const std::vector<IValue>& arguments) {
  std::vector<std::pair<at::Generator, at::Generator>> generators;  // Each, with a copy of it.
  for (const Device device : compiled->plan.generators) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    generators.emplace_back(generator, copy_of_generator(generator, device));
  }
  try {
    return call(compiled, arguments);
  } catch (const vm::OverBudget&) {
    for (auto& [generator, before] : generators) {
      TORCH_CHECK(
          before.defined(),
          "a loop that draws random numbers outgrew loop_memory while a CUDA graph was being "
          "captured: run the step once before capturing it");
      const at::Tensor state = before.get_state();
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
    return std::nullopt;
  }
}

}  // namespace anf
