#include "autograd/tape/program.h"

#include <torch/csrc/autograd/functions/utils.h>

#include "autograd/call.h"
#include "autograd/node.h"
#include "ir/clone.h"
#include "opt/passes.h"
#include "transforms/k/k_transform.h"

namespace anf::tape {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// The arguments are values of the forward pass, which have their own history.
class AnfTapeBackward : public autograd::Node {
 public:
  AnfTapeBackward(std::shared_ptr<const Program> program, Arguments arguments,
                  autograd::edge_list&& edges)
      : Node(std::move(edges)), program_(std::move(program)) {
    saved_.reserve(arguments.size());
    for (const IValue& value : arguments) {
      if (value.isTensor()) {
        saved_.emplace_back(autograd::SavedVariable(value.toTensor(), false));
      } else {
        saved_.emplace_back(value);
      }
    }
  }

  std::string name() const override { return "AnfTapeBackward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& entry : saved_) {
      if (auto* variable = std::get_if<autograd::SavedVariable>(&entry)) variable->reset_data();
    }
  }

 private:
  std::vector<IValue> unpack() {
    const std::scoped_lock lock(mutex_);
    std::vector<IValue> values;
    for (const auto& entry : saved_) {
      const auto* variable = std::get_if<autograd::SavedVariable>(&entry);
      values.push_back(variable ? variable->unpack() : std::get<IValue>(entry));
    }
    return values;
  }

  variable_list apply(variable_list&& douts) override {
    std::vector<bool> wanted(num_outputs());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    std::vector<IValue> arguments = unpack();
    for (const at::Tensor& dout : douts) {
      if (dout.defined()) arguments.emplace_back(dout);
    }
    const auto compiled = program_->derivative(douts, wanted)->compiled_for(arguments);
    variable_list gradients;
    for (const IValue& result : call(compiled, std::move(arguments))) {
      at::Tensor gradient = result.isTensor() ? result.toTensor() : at::Tensor();
      // A leaf may adopt its gradient, and can't tell that a view made below autograd is shared.
      const bool is_shared =
          gradient.defined() && gradient.has_storage() && gradient.storage().use_count() > 1;
      gradients.push_back(is_shared ? gradient.clone() : gradient);
    }
    return gradients;
  }

  std::shared_ptr<const Program> program_;
  std::vector<std::variant<IValue, autograd::SavedVariable>> saved_;
};

NodePointer node_for(std::shared_ptr<const Program> program, Arguments arguments) {
  if (!c10::GradMode::is_enabled()) return nullptr;
  autograd::edge_list edges(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isTensor()) edges[i] = autograd::impl::gradient_edge(arguments[i].toTensor());
  }
  if (std::ranges::none_of(edges, &autograd::Edge::is_valid)) return nullptr;
  return make_node<AnfTapeBackward>(std::move(program), arguments, std::move(edges));
}

}  // namespace

Program::Program(Graph* graph, vm::Tier tier)
    : module_(graph->module->host()),
      graph_(clone(graph, module_)),
      executable_(compile_bytecode(graph_, tier), module_.host()) {}

variable_list Program::run(std::vector<IValue> arguments) const {
  const NodePointer node = node_for(shared_from_this(), arguments);
  variable_list results;
  for (IValue& value : vm::unpack_tuple(executable_.run(std::move(arguments)))) {
    at::Tensor result = value.isTensor() ? std::move(value).toTensor() : at::Tensor();
    // It may be an argument, or another result.
    const bool is_shared = result.defined() && (result.use_count() > 1 || result.requires_grad());
    results.push_back(is_shared ? without_history(result) : std::move(result));
    if (node) autograd::set_history(results.back(), node);
  }
  return results;
}

std::shared_ptr<const Function> Program::derivative(c10::ArrayRef<at::Tensor> douts,
                                                    const std::vector<bool>& wanted) const {
  Key key;
  for (const at::Tensor& dout : douts) key.add(dout.defined());
  for (const bool is_wanted : wanted) key.add(is_wanted);
  if (auto found = derivatives_.find(key)) return found;

  const auto module = std::make_shared<Module>(module_.host());
  Graph* graph = clone(graph_, *module);
  const Nodes calls = Manager(graph).calls(graph);
  const Builder builder(graph, {.order = std::numeric_limits<int32_t>::max()});
  Nodes wrt;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) wrt.push_back(graph->parameters[i]);
  }
  std::vector<Seed> seeds;
  for (size_t i = 0; i < douts.size(); ++i) {
    if (!douts[i].defined()) continue;
    Node* result = builder.item(graph->output, i);
    seeds.push_back({result, graph->add_parameter("dout", result->type.sensitivity().not_zero())});
  }
  const Nodes found = KTransform().pull_back(builder, calls, seeds, wrt);
  Nodes gradients;
  for (size_t next = 0; const bool is_wanted : wanted)
    gradients.push_back(is_wanted ? found[next++] : builder.zero());
  graph->output = builder.tuple(std::move(gradients));
  optimize(graph);
  return derivatives_.put(
      key, std::make_shared<Function>(module, graph, module_.host(), Function::Options()));
}

}  // namespace anf::tape
