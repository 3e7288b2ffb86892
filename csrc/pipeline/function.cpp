#include "pipeline/function.h"

#include "ops/host.h"

namespace anf {
namespace {

constexpr size_t kMaxPlans = 64;

std::string describe_argument(const Type& type) {
  return type.is_number() && type.value() ? type.value()->str() : type.str();
}

// The first difference, in the user's words.
std::string what_changed(const Graph* graph, const Signature& before, const Signature& now) {
  for (size_t i = 0; i < now.types.size(); ++i) {
    const std::string& name = graph->parameters[i]->name;
    if (before.types[i] != now.types[i]) {
      return (name.empty() ? "an argument" : name) + " changed from " +
             describe_argument(before.types[i]) + " to " + describe_argument(now.types[i]);
    }
    if (before.requires_grad[i] != now.requires_grad[i]) return name + ".requires_grad changed";
  }
  if (before.loop_memory.was_exceeded != now.loop_memory.was_exceeded) {
    return "its loops saved more than loop_memory";
  }
  if (before.tier != now.tier) return "a dispatch mode was entered or left";
  return "the way that arguments overlap changed";
}

}  // namespace

Function::Function(std::shared_ptr<const Module> module, Graph* graph, std::shared_ptr<Host> host,
                   Options options)
    : module_(std::move(module)),
      graph_(graph),
      host_(std::move(host)),
      options_(std::move(options)),
      guards_(graph, options_.varying),
      plans_(kMaxPlans) {}

std::shared_ptr<const Function::Outcome> Function::compile(Signature signature) const {
  // Whatever watches the ATen tier would see a second run as well.
  signature.allows_taylor_mode = signature.tier == vm::Tier::Fused;
  signature.is_backward = options_.is_backward;
  const auto outcome = std::make_shared<Outcome>(Outcome{std::move(signature)});
  const std::shared_ptr<const Outcome> last = plans_.latest();
  const PlanTimer timer(host_.get(), graph_->name,
                        last ? what_changed(graph_, last->signature, outcome->signature) : "");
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
  timer.report();
  return outcome;
}

std::shared_ptr<const Function::Outcome> Function::plan_for(Arguments arguments,
                                                            Guards::Sizes sizes) const {
  const LoopMemory loop_memory{options_.loop_memory, is_over_budget_};
  Key key = guards_.key(arguments, sizes);
  key.add(loop_memory.was_exceeded);
  if (auto found = plans_.find(key)) return found;
  Signature signature = guards_.signature(arguments, sizes);
  signature.loop_memory = loop_memory;
  std::shared_ptr<const Outcome> outcome = compile(std::move(signature));
  if (sizes == Guards::Sizes::Symbolic && !options_.varying.empty() &&
      (!outcome->is_covered() || outcome->compiled->plan.wants_exact_sizes)) {
    // A few rules unroll along a dimension, or compare two, and Taylor mode numbers the columns.
    // Those need a plan for each size.
    const auto exact = plan_for(arguments, Guards::Sizes::Exact);
    const bool is_better = outcome->is_covered()
                               ? exact->is_covered() && exact->compiled->plan.uses_taylor_mode
                               : exact->is_covered() || (exact->compiled && !outcome->compiled);
    if (is_better) {
      outcome = std::make_shared<Outcome>(
          Outcome{.signature = outcome->signature, .needs_exact_sizes = true});
    }
  }
  return plans_.put(key, std::move(outcome));
}

std::shared_ptr<const Compiled> Function::compiled_for(Arguments arguments) const {
  std::shared_ptr<const Outcome> outcome = plan_for(arguments, Guards::Sizes::Symbolic);
  if (outcome->needs_exact_sizes) outcome = plan_for(arguments, Guards::Sizes::Exact);
  if (const auto& refusal = outcome->refusal) throw Unsupported(*refusal);
  return outcome->compiled;
}

}  // namespace anf
