#include "ops/host.h"
#include "pipeline/function.h"
#include "pipeline/strides.h"

namespace anf {

Compiled::Compiled(Graph* source, const Signature& signature, const std::shared_ptr<Host>& host)
    : plan(source, signature, host),
      forward(std::move(plan.forward), host),
      source_(source),
      signature_(signature),
      backwards_(16 * plan.segments.size()) {
  for (const Plan::Step& step : plan.steps) {
    std::optional<vm::AtenCall>& view = views.emplace_back();
    if (step.view && step.view->op == Op::Aten) view.emplace(*step.view);
  }
}

std::shared_ptr<const Compiled> Compiled::in_reverse_mode() const {
  if (auto found = reverse_.find({})) return found;
  Signature signature = signature_;
  signature.allows_taylor_mode = false;
  return reverse_.put({}, std::make_shared<const Compiled>(source_, signature, plan.module.host()));
}

std::shared_ptr<const Backward> Compiled::backward(size_t index, c10::ArrayRef<at::Tensor> douts,
                                                   const std::vector<bool>& wanted,
                                                   bool create_graph) const {
  const Segment& segment = plan.segments[index];
  // A program that runs at once is planned for each dout's own strides, which are often those of a
  // broadcast. If they would need a symbol, it expects the usual ones, and copies the dout.
  const auto pattern_of = [&](size_t i) -> std::optional<StridePattern> {
    const TensorType* type = segment.outputs()[i]->type.tensor();
    if (create_graph || !type || !type->has_sizes() || !is_ordinary(douts[i])) return std::nullopt;
    StridePattern pattern(douts[i], type->sizes, !plan.symbols.empty());
    return pattern.has_free_stride() ? std::nullopt : std::optional(std::move(pattern));
  };
  vm::Tier tier = current_tier();
  Key key;
  for (const bool is_wanted : wanted) key.add(is_wanted);
  for (size_t i = 0; i < douts.size(); ++i) {
    if (!douts[i].defined()) continue;
    key.add(-1 - static_cast<int64_t>(i));
    if (!is_ordinary(douts[i])) tier = vm::Tier::Aten;
    if (const auto pattern = pattern_of(i)) pattern->add_to(key);
  }
  key.add({static_cast<int64_t>(index), static_cast<int64_t>(tier), create_graph});
  if (auto found = backwards_.find(key)) return found;

  std::vector<Type> types(segment.outputs().size(), Kind::Zero);
  for (size_t i = 0; i < douts.size(); ++i) {
    if (!douts[i].defined()) continue;
    types[i] = segment.outputs()[i]->type.sensitivity().not_zero();
    if (const auto pattern = pattern_of(i)) {
      TensorType type = *types[i].tensor();
      int unused = 0;
      type.strides = pattern->strides(type.sizes, unused);
      types[i] = type;
    }
  }
  const std::shared_ptr<Host>& host = plan.module.host();
  const PlanTimer timer(host.get(), segment.name(), "");
  const auto module = std::make_shared<Module>(host);
  Graph* graph = segment.backward(types, wanted, *module, create_graph);
  const auto backward = std::make_shared<Backward>();
  if (create_graph) {
    Function::Options options;
    options.is_backward = true;
    for (size_t i = 0; i < graph->parameters.size(); ++i) {
      const Type type = graph->parameters[i]->type.not_zero();
      const TensorType* tensor = type.tensor();
      if (tensor ? tensor->is_static() : !type.size().is_symbolic()) continue;
      options.varying.push_back({i, type, true});
    }
    backward->function = std::make_shared<Function>(module, graph, host, std::move(options));
  } else {
    const Manager manager(graph);
    for (const Node* parameter : graph->parameters)
      backward->is_read.push_back(!manager.uses(parameter).empty());
    backward->executable.emplace(compile_bytecode(graph, tier), host);
  }
  timer.report();
  return backwards_.put(key, backward);
}

}  // namespace anf
