#include "pipeline/function.h"

namespace anf {

Compiled::Compiled(Graph* source, const Signature& signature, const std::shared_ptr<Host>& host)
    : plan(source, signature, host),
      forward(std::move(plan.forward), host),
      backwards_(16 * plan.segments.size()) {
  for (const Plan::Step& step : plan.steps) {
    std::optional<vm::AtenCall>& view = views.emplace_back();
    if (step.view && step.view->op == Op::Aten) view.emplace(*step.view);
  }
}

std::shared_ptr<const Backward> Compiled::backward(size_t index, c10::ArrayRef<at::Tensor> douts,
                                                   const std::vector<bool>& wanted,
                                                   bool create_graph) const {
  const Segment& segment = plan.segments[index];
  const auto is_exact = [&](size_t i) {
    const TensorType* type = segment.outputs()[i]->type.tensor();
    return type && type->is_static() && is_ordinary(douts[i]);
  };
  vm::Tier tier = current_tier();
  Key key;
  for (const bool is_wanted : wanted) key.add(is_wanted);
  for (size_t i = 0; i < douts.size(); ++i) {
    if (!douts[i].defined()) continue;
    key.add(-1 - static_cast<int64_t>(i));
    if (!is_ordinary(douts[i])) tier = vm::Tier::Aten;
    if (is_exact(i) && !create_graph) key.add(douts[i].strides());
  }
  key.add({static_cast<int64_t>(index), static_cast<int64_t>(tier), create_graph});
  if (auto found = backwards_.find(key)) return found;

  std::vector<Type> types(segment.outputs().size(), Kind::Zero);
  for (size_t i = 0; i < douts.size(); ++i) {
    if (!douts[i].defined()) continue;
    types[i] = is_exact(i) && !create_graph ? vm::type_of(douts[i])
                                            : segment.outputs()[i]->type.sensitivity().not_zero();
  }
  const std::shared_ptr<Host>& host = plan.module.host();
  const auto module = std::make_shared<Module>(host);
  Graph* graph = segment.backward(types, wanted, *module, create_graph);
  const auto backward = std::make_shared<Backward>();
  if (create_graph) {
    Function::Options options;
    size_t position = 0;
    for (const Segment::Saved& saved : segment.saved()) {
      if (saved.value->calls(Op::Size)) options.fixed.push_back(position);
      position += saved.history == Segment::Saved::History::Replayed ? 0 : 1;
    }
    backward->function = std::make_shared<Function>(module, graph, host, std::move(options));
  } else {
    backward->executable.emplace(compile_bytecode(graph, tier), host);
  }
  return backwards_.put(key, backward);
}

}  // namespace anf
