#include "pipeline/controls.h"

#include <algorithm>

#include "ir/clone.h"
#include "ops/aliasing.h"
#include "ops/control.h"
#include "ops/updates.h"
#include "opt/passes.h"

namespace anf {
namespace {

bool draws(const Node* call) { return call->primitive() && call->primitive()->is_random; }

Device device_of(const Node* draw) {
  const Type& type = draw->type.is(Kind::Tuple) ? draw->type.elements()[0] : draw->type;
  return type.tensor() ? type.tensor()->device : c10::kCPU;
}

Node*& token_of(Node* call) {
  return *std::ranges::find(call->inputs, Kind::Token,
                            [](Node* node) { return node->type.kind(); });
}

// A replay is run only for its lists and its token. Saving a large buffer that it merely writes to
// would cost a copy of that buffer.
std::vector<size_t> unread_inputs(const Node* call) {
  if (updated_by(call).empty()) return {};
  Module scratch(call->graph->module->host());
  const Builder builder(scratch.add_graph("replay"));
  Nodes inputs = call->inputs;
  for (Node*& input : inputs) {
    if (Graph* body = input->as_graph()) input = scratch.constant(clone(body, scratch));
    if (!input->is_constant()) input = builder.graph->add_parameter("", input->type);
  }
  Nodes kept = builder.items(copy_call(call, builder.graph, inputs));
  std::erase_if(kept, [](const Node* result) { return result->type.is(Kind::Tensor); });
  builder.graph->output = builder.tuple(std::move(kept));
  prune_control(builder.graph);
  const Manager manager(builder.graph);
  std::vector<size_t> unread;
  for (size_t i = first_argument(call); i < inputs.size(); ++i) {
    if (inputs[i]->type.tensor() && manager.uses(inputs[i]).empty()) unread.push_back(i);
  }
  return unread;
}

}  // namespace

Controls::Controls(Graph* graph, NodeSpan sources, const NodeSet& overwritten) {
  for (Node* call : Nodes(Manager(graph).calls(graph))) {
    if (!is_control(call) && !call->calls(Op::ListAdd) && !call->calls(Op::Closure)) continue;
    // Residuals or a result may hold on to these after they have been overwritten.
    for (Node*& input : call->inputs) {
      if (!input->type.tensor() || !overwritten.contains(memory_owner(input))) continue;
      input = Builder(graph, call->origin).call("clone", {input});
    }
  }
  const Nodes calls = Manager(graph).calls(graph);
  const auto active = active_nodes(calls, sources);
  for (Node* call : calls) {
    const Node* draw = active.contains(call) ? find_inside(call, draws) : nullptr;
    if (!draw) continue;
    const Builder builder(graph, call->origin);
    Node*& token = token_of(call);
    Node* state = random_states_[call] = builder.call(
        Op::SwapRandom, {builder.constant(device_of(draw)), builder.constant(None{}), token},
        TensorType::dense(DType::Byte, c10::kCPU, {kUnknown}));
    token = builder.call(Op::After, {token, state});
  }
  k_.add_residuals(calls, active);
  for (const Node* call : calls) {
    if (k_.has_residuals(call)) unread_[call] = unread_inputs(call);
  }
}

Nodes Controls::replayed_inputs(const Node* call, Module& module) const {
  Nodes inputs = call->inputs;
  if (const auto unread = unread_.find(call); unread != unread_.end()) {
    for (const size_t position : unread->second) inputs[position] = module.constant(Zero{});
  }
  return inputs;
}

Nodes Controls::replay_inputs(NodeSpan values, const NodeSet& active) const {
  const auto is_replayed = [&](const Node* node) {
    return node->calls(Op::Tuple) || is_control(node) || node->calls(Op::ListGet) ||
           (node->type.is(Kind::List) && active.contains(node));
  };
  Nodes todo;
  std::ranges::copy_if(values, std::back_inserter(todo), [&](const Node* value) {
    return value->type.is(Kind::List) && is_replayed(value);
  });
  NodeSet seen(todo.begin(), todo.end());
  Nodes inputs;
  while (!todo.empty()) {
    const Node* call = todo.back();
    todo.pop_back();
    if (const auto state = random_states_.find(call); state != random_states_.end()) {
      inputs.push_back(state->second);
    }
    for (Node* input : replayed_inputs(call, *call->graph->module)) {
      if (input->is_constant() || input->type.is(Kind::Token) || !seen.insert(input).second)
        continue;
      (is_replayed(input) ? todo : inputs).push_back(input);
    }
  }
  return inputs;
}

Node* Controls::replay(const Node* call, Graph* into, Nodes& unclosed) const {
  Module& module = *into->module;
  Node* copy = unclosed.emplace_back(copy_call(call, into, replayed_inputs(call, module)));
  copy->pinned = false;
  for (Node*& input : copy->inputs) {
    if (Graph* body = input->as_graph()) input = module.constant(clone(body, module));
    if (input->type.is(Kind::Token)) input = module.constant(Token{});
  }
  const auto state = random_states_.find(call);
  if (state == random_states_.end()) return copy;

  // Replays come one after another, since they share the generator.
  const Builder builder(into, call->origin);
  Node* device = state->second->operand(0);
  const bool has_token = into->output->calls(Op::After);
  Node* token = has_token ? into->output->operand(1) : builder.constant(Token{});
  const Type& type = state->second->type;
  Node* present = builder.call(Op::SwapRandom, {device, state->second, token}, type);
  unclosed.push_back(present);
  token_of(copy) = builder.call(Op::After, {token, present});
  const auto& results = copy->type.elements();
  token =
      builder.item(copy, std::ranges::find(results, Kind::Token, &Type::kind) - results.begin());
  Node* restored = builder.call(Op::SwapRandom, {device, present, token}, type);
  into->output = builder.call(Op::After, {has_token ? into->output->operand(0) : into->output,
                                          builder.call(Op::After, {token, restored})});
  return copy;
}

}  // namespace anf
