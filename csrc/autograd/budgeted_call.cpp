#include "autograd/budgeted_call.h"

#include <ATen/Context.h>

namespace anf {

std::optional<std::vector<IValue>> call_within_budget(
    const std::shared_ptr<const Compiled>& compiled, const std::vector<IValue>& arguments) {
  std::vector<std::pair<at::Generator, at::Generator>> generators;  // Each, with a copy of it.
  for (const Device device : compiled->plan.generators) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    generators.emplace_back(generator, generator.clone());
  }
  try {
    return call(compiled, arguments);
  } catch (const vm::OverBudget&) {
    for (auto& [generator, before] : generators) {
      const at::Tensor state = before.get_state();
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
    return std::nullopt;
  }
}

}  // namespace anf
