// K of a loop or a recursion that is marked `recompute`. Forward stays as it is, and saves nothing
// but the arguments. Backward makes the residuals, and uses them at once:
//
//   recompute y = loop(f, x)       recompute dx = invoke(redo_f, dy, x)
//
//   fn redo_f(dy, x) { _, r = loop(K_f, x)  return loop(back_f, dy, r) }
//
// The call of redo_f has the mark too, so the next order keeps no residuals either.
#include <algorithm>

#include "ir/clone.h"
#include "ops/control.h"
#include "opt/passes.h"
#include "transforms/k/draws.h"
#include "transforms/k/k_transform.h"

namespace anf {
namespace {

// An unmarked copy of the call in `graph`, which gains a parameter for each of its arguments.
Node* call_on_parameters(const Node* call, Graph* graph) {
  Nodes inputs = call->inputs;
  for (Node*& input : std::span(inputs).subspan(first_argument(call))) {
    input = graph->add_parameter(input->current()->name, input->current()->type);
  }
  Node* copy = copy_call(call, graph, std::move(inputs));
  copy->origin.recompute = 0;
  copy->pinned = false;
  return copy;
}

// Gives the call one more result: the list from which its draws can be repeated.
void add_list_of_draws(Node* call) {
  Module& module = *call->graph->module;
  const Builder builder(module.add_graph("keep_" + bodies_of(call)[0]->name), call->origin);
  Node* inner = call_on_parameters(call, builder.graph);
  const KeptDraws kept = keep_draws(inner);
  Nodes results = Builder(builder.graph, inner->origin).items(inner);
  results[token_result(inner)] = kept.token;
  results.push_back(kept.list);
  set_results(builder.graph, std::move(results));
  call->inputs[0] = module.constant(primitive(Op::Invoke));
  call->inputs[1] = module.constant(builder.graph);
  add_result_type(call, Kind::List);
}

// Whether it calls back into a recursion that K is still working on, which has no backward yet.
bool reaches_unfinished(Graph* graph) {
  const Manager manager(graph);
  return std::ranges::any_of(manager.graphs(), [](const Graph* body) {
    return body->output->value.is<None>() && body->output->is_constant();
  });
}

}  // namespace

bool is_checkpointed(const Node* call) {
  return call->origin.recompute != 0 && (call->calls(Op::Loop) || call->calls(Op::Invoke));
}

// Backward takes the arguments, a dout for each result, the gradient so far of each argument, and
// the list of draws. It gives each argument's gradient.
KTransform::Checkpoint KTransform::transform_checkpoint(Node* call, std::vector<bool> is_active) {
  Module& module = *call->graph->module;
  Graph* graph = module.add_graph("redo_" + bodies_of(call)[0]->name);
  Node* replay = call_on_parameters(call, graph);
  const Builder builder(graph, {call->origin.file, call->origin.line, Role::Backward});
  const Nodes arguments = graph->parameters;

  Nodes douts;
  for (const Type& type : call->type.elements()) {
    douts.push_back(graph->add_parameter("dout", type.sensitivity()));
  }
  Adjoints adjoints(builder);
  NodeSet active = {replay};
  for (size_t i = 0; i < arguments.size(); ++i) {
    Node* sum = graph->add_parameter("sum", arguments[i]->type.sensitivity());
    if (!is_active[i]) continue;
    adjoints.add(arguments[i], sum);
    active.insert(arguments[i]);
  }
  Node* draws = graph->add_parameter("draws", Kind::List);

  const bool repeats_draws = has_draws(call);
  add_residuals(Nodes{replay}, active);
  Nodes out = builder.items(replay);
  if (repeats_draws) {
    Node* token = repeat_draws(replay, draws, builder.constant(Token{})).token;
    out.back() = builder.call(Op::After, {out.back(), token});
    add_list_of_draws(call);
  }
  pull_back_graphs(builder, replay, builder.tuple(out), builder.tuple(douts), adjoints);
  Nodes gradients;
  for (const Node* argument : arguments) gradients.push_back(adjoints.total(argument));
  set_results(graph, std::move(gradients));

  // A buffer that the call only writes to must not be saved, or the write would have to copy it.
  std::vector is_read(arguments.size(), true);
  if (!reaches_unfinished(graph)) {
    graph = clone(graph, module);
    prune_control(graph);
    const Manager manager(graph);
    for (size_t i = 0; i < is_read.size(); ++i) {
      is_read[i] = !manager.uses(graph->parameters[i]).empty();
    }
  }
  return {graph, std::move(is_active), std::move(is_read), repeats_draws};
}

void KTransform::pull_back_checkpoint(const Builder& builder, const Node* call, Node* out,
                                      Node* dout, Adjoints& adjoints) const {
  const Checkpoint& checkpoint = checkpoints_.at(call);
  Module& module = *builder.graph->module;
  // The optimiser will edit it, which it must not do to another module's graph.
  Graph* body = checkpoint.backward;
  Nodes operands = {module.constant(body->module == &module ? body : clone(body, module))};

  Nodes arguments;
  for (Node* argument : passed_by(call)) arguments.push_back(argument->current());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i]->type.is(Kind::Token)) {
      operands.push_back(builder.constant(Token{}));
    } else {
      operands.push_back(checkpoint.is_read[i] ? arguments[i] : builder.zero());
    }
  }
  const size_t results = call->type.elements().size() - (checkpoint.repeats_draws ? 1 : 0);
  for (size_t i = 0; i < results; ++i) operands.push_back(builder.item(dout, i));
  std::vector<Type> types;
  for (size_t i = 0; i < arguments.size(); ++i) {
    operands.push_back(checkpoint.is_active[i] ? adjoints.take(arguments[i]) : builder.zero());
    types.push_back(arguments[i]->type.sensitivity());
  }
  operands.push_back(checkpoint.repeats_draws ? builder.item(out, results) : builder.zero());

  Node* gradients = builder.call(Op::Invoke, std::move(operands), Type::tuple(std::move(types)));
  gradients->origin.recompute = call->origin.recompute;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!checkpoint.is_active[i] || arguments[i]->is_constant()) continue;
    adjoints.add(arguments[i], builder.item(gradients, i));
  }
}

}  // namespace anf
