#include "pipeline/forward.h"

#include <algorithm>

#include "ops/aliasing.h"
#include "ops/control.h"
#include "opt/passes.h"
#include "transforms/k/activity.h"

namespace anf {
namespace {

// Backward may read a result that forward doesn't, such as the mean of a layer norm.
void add_with_reads(Nodes& calls, Node* call, const Manager& manager) {
  calls.push_back(call);
  if (!call->type.is(Kind::Tuple) || call->calls(Op::Tuple) || call->calls(Op::After)) return;
  std::vector<bool> is_read(call->type.elements().size());
  for (const Use& use : manager.uses(call)) {
    if (!use.user || !use.user->calls(Op::GetItem)) continue;
    if (const auto index = use.user->operand(1)->type.integer()) is_read.at(*index) = true;
  }
  for (size_t i = 0; i < is_read.size(); ++i) {
    Node* read = is_read[i] ? nullptr : Builder(call->graph, call->origin).item(call, i);
    if (read && read->is_call()) calls.push_back(read);
  }
}

bool is_transient(const Node* call, const Manager& manager) {
  const auto stays_inside = [&](const Use& use) {
    return use.user &&
           (use.user->origin.recompute == call->origin.recompute || use.user->calls(Op::After));
  };
  return call->origin.recompute != 0 && std::ranges::all_of(manager.uses(call), stays_inside);
}

bool calls_back(Graph* root) {
  const Manager manager(root);
  const auto is_callback = [](const Node* call) { return call->calls(Op::Callback); };
  // A rule's graph runs only in backward.
  return std::ranges::any_of(manager.calls(root), [&](const Node* call) {
    return is_callback(call) || find_inside(call, is_callback);
  });
}

}  // namespace

Forward::Forward(Graph* graph, const std::vector<bool>& requires_grad,
                 std::vector<WrittenInput> written, vm::Tier tier, bool has_flags)
    : graph(graph), tier(tier), written(std::move(written)) {
  Nodes sources;
  for (size_t i = 0; i < requires_grad.size(); ++i) {
    if (requires_grad[i]) sources.push_back(graph->parameters[i]);
  }
  // A dispatch mode must see the argument itself, and a callback could free its memory.
  const bool can_borrow = tier == vm::Tier::Fused && !this->written.empty() && !calls_back(graph);
  NodeSet copied;
  for (WrittenInput& input : this->written) {
    overwritten.insert(graph->parameters[input.position]);
    input.is_borrowed &= can_borrow;
    if (!input.is_borrowed) copied.insert(graph->parameters[input.position]);
  }
  controls = std::make_shared<Controls>(graph, sources, copied);

  const Manager manager(graph);
  for (Node* call : manager.calls(graph)) {
    if (!call->primitive()) throw Unsupported("a call that was never inlined", call->origin);
    add_with_reads(calls, call, manager);
  }
  for (const Node* call : calls) {
    if (is_transient(call, manager)) transient.insert(call);
  }

  symbols = symbols_of(graph);
  const Builder builder(graph);
  const bool has_token = graph->output->calls(Op::After);
  token = has_token ? graph->output->operand(1) : builder.constant(Token{});
  results = builder.items(has_token ? graph->output->operand(0) : graph->output);
  if (has_flags) {
    const size_t count = results.size() / 2;
    for (size_t i = 0; i < count; ++i) {
      if (!results[count + i]->is_constant()) flags[results[i]] = results[count + i];
    }
    results.resize(count);
  }
  finals.assign(results.end() - std::ssize(this->written), results.end());
  results.resize(results.size() - finals.size());

  active = active_nodes(calls, sources);

  shared.insert(graph->parameters.begin(), graph->parameters.end());
  for (Node* result : results) shared.insert(memory_owner(result));
  for (size_t i = 0; i < finals.size(); ++i) {
    if (this->written[i].is_borrowed) shared.insert(memory_owner(finals[i]));
  }
}

}  // namespace anf
