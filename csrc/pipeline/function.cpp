#include "pipeline/function.h"

#include <ATen/SavedTensorHooks.h>

namespace anf {
namespace {

constexpr size_t kMaxPlans = 64;
constexpr size_t kMaxSightings = 256;
// After this many plans, a shape gets its own only once it has come this many times. Until then it
// shares a plan that knows only the sizes that have never changed, and so fuses less.
constexpr size_t kEagerPlans = 8;
constexpr int kSightingsToPlan = 3;

}  // namespace

Function::Function(std::shared_ptr<const Module> module, Graph* graph, std::shared_ptr<Host> host,
                   Options options)
    : module_(std::move(module)),
      graph_(graph),
      host_(std::move(host)),
      options_(std::move(options)),
      guards_(graph, options_.fixed, options_.loose),
      exact_(kMaxPlans),
      shapeless_(kEagerPlans),
      sightings_(kMaxSightings) {}

std::shared_ptr<const Function::Outcome> Function::compile(Signature signature) const {
  const auto outcome = std::make_shared<Outcome>(Outcome{std::move(signature)});
  try {
    const auto compiled = std::make_shared<const Compiled>(graph_, outcome->signature, host_);
    for (size_t i = 0; i < options_.requires_grad.size(); ++i) {
      const std::optional<bool> ours = compiled->plan.results_require_grad.at(i);
      if (ours && options_.requires_grad[i].value_or(*ours) != *ours) {
        throw Unsupported(
            *ours ? "a result that eager doesn't differentiate, though its inputs need gradients"
                  : "a result whose gradient goes to no input");
      }
    }
    outcome->compiled = compiled;
  } catch (const Unsupported& refusal) {
    outcome->refusal = refusal;
  }
  return outcome;
}

std::shared_ptr<const Compiled> Function::shapeless_for(Arguments arguments, const Key& key) const {
  // A checkpoint runs the call twice, and both runs must save the same tensors.
  if (at::SavedTensorDefaultHooks::get_hooks()) return nullptr;
  const std::optional<Key> family = guards_.shapeless_key(arguments);
  if (!family) return nullptr;
  Signature signature = guards_.signature(arguments);
  std::shared_ptr<const Outcome> known = shapeless_.find(*family);
  for (size_t i = 0; known && i < signature.types.size(); ++i) {
    signature.types[i] = known->signature.types[i].join(signature.types[i]);
  }
  const bool is_wider = !known || known->signature.types != signature.types;
  if (!known || compilations_ < kEagerPlans) {
    shapeless_.put(*family, std::make_shared<Outcome>(Outcome{std::move(signature)}));
    return nullptr;
  }
  auto count = sightings_.find(key);
  if (!count) count = sightings_.put(key, std::make_shared<std::atomic<int>>());
  if (++*count >= kSightingsToPlan) return nullptr;
  if (is_wider || (!known->compiled && !known->refusal))
    known = shapeless_.put(*family, compile(std::move(signature)));
  return known->compiled && known->compiled->plan.is_covered ? known->compiled : nullptr;
}

std::shared_ptr<const Compiled> Function::compiled_for(Arguments arguments) const {
  const Key key = guards_.key(arguments);
  std::shared_ptr<const Outcome> outcome = exact_.find(key);
  if (!outcome) {
    if (auto shared = shapeless_for(arguments, key)) return shared;
    outcome = exact_.put(key, compile(guards_.signature(arguments)));
    ++compilations_;
  }
  if (const auto& refusal = outcome->refusal) throw Unsupported(*refusal);
  return outcome->compiled;
}

}  // namespace anf
