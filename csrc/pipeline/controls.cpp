#include "pipeline/controls.h"

#include <algorithm>

#include "ir/clone.h"
#include "ops/aliasing.h"
#include "ops/control.h"
#include "ops/updates.h"
#include "opt/passes.h"
#include "transforms/k/draws.h"

namespace anf {
namespace {

bool gives_list(const Node* call) {
  return is_control(call) && std::ranges::count(call->type.elements(), Kind::List, &Type::kind) > 0;
}

// Has a call keep its draws, and returns their list.
Node* list_draws(Node* call, const Manager& manager) {
  const KeptDraws kept = keep_draws(call);
  for (const Use& use : manager.uses(call)) {
    if (use.user && use.user->type.is(Kind::Token)) use.user->replacement = kept.token;
  }
  return kept.list;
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
  const Manager manager(graph);
  const Nodes& calls = manager.calls(graph);
  const auto active = active_nodes(calls, sources);
  for (Node* call : calls) {
    if ((active.contains(call) || gives_list(call)) && has_draws(call))
      draws_[call] = list_draws(call, manager);
  }
  k_.add_residuals(calls, active);
  for (const Node* call : calls) {
    if (gives_list(call)) unread_[call] = unread_inputs(call);
  }
}

Nodes Controls::replayed_inputs(const Node* call, Module& module) const {
  Nodes inputs = call->inputs;
  if (const auto unread = unread_.find(call); unread != unread_.end()) {
    for (const size_t position : unread->second) inputs[position] = module.constant(Zero{});
  }
  return inputs;
}

bool Controls::is_rebuilt(const Node* node) {
  return node->type.is(Kind::List) && node->is_call() && !node->calls(Op::KeepDraws);
}

Nodes Controls::replay_inputs(NodeSpan values) const {
  const auto is_replayed = [&](const Node* node) {
    return node->calls(Op::Tuple) || is_control(node) || node->calls(Op::ListGet) ||
           is_rebuilt(node);
  };
  Nodes todo;
  std::ranges::copy_if(values, std::back_inserter(todo), is_rebuilt);
  NodeSet seen(todo.begin(), todo.end());
  Nodes inputs;
  while (!todo.empty()) {
    const Node* call = todo.back();
    todo.pop_back();
    if (const auto kept = draws_.find(call); kept != draws_.end()) inputs.push_back(kept->second);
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
  const auto kept = draws_.find(call);
  if (kept == draws_.end()) return copy;

  // Replays come one after another, since each draw goes to the one that began last.
  const Builder builder(into, call->origin);
  const bool has_token = into->output->calls(Op::After);
  Node* token = has_token ? into->output->operand(1) : builder.constant(Token{});
  const RepeatedDraws repeated = repeat_draws(copy, kept->second, token);
  unclosed.push_back(repeated.start);
  into->output = builder.call(
      Op::After, {has_token ? into->output->operand(0) : into->output, repeated.token});
  return copy;
}

}  // namespace anf
