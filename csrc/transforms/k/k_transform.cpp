#include "transforms/k/k_transform.h"

#include <algorithm>
#include <ranges>

#include "ir/clone.h"
#include "ops/control.h"
#include "ops/infer.h"
#include "transforms/k/body.h"
#include "transforms/rules/registry.h"

namespace anf {
namespace {

// The tensors that the user holds as each call's results. A rule must read its `out` from these,
// or its own gradient would go round a hook, or miss an output.
class Results {
 public:
  explicit Results(NodeSpan calls) {
    for (Node* call : calls) {
      const auto index = call->calls(Op::GetItem) ? call->operand(1)->type.integer() : std::nullopt;
      if (!index) continue;
      const Node* source = call->operand(0);
      elements_.emplace(std::pair(source, *index), call);
      // A hook is a rule whose values are its inputs.
      if (!source->calls(Op::WithRule) || !source->operand(1)->calls(Op::Tuple)) continue;
      if (source->operand(1)->inputs == source->operand(2)->inputs) {
        hooked_[source->operand(1)->operand(*index)] = call;
      }
    }
  }

  Node* of(const Builder& builder, Node* call) const {
    if (!call->type.is(Kind::Tuple) || call->calls(Op::Tuple)) return with_hook(call);
    Nodes parts;
    for (int64_t i = 0; i < std::ssize(call->type.elements()); ++i) {
      const auto found = elements_.find({call, i});
      parts.push_back(found == elements_.end() ? builder.item(call, i) : with_hook(found->second));
    }
    return builder.tuple(std::move(parts));
  }

 private:
  Node* with_hook(Node* tensor) const {
    const auto found = hooked_.find(tensor);
    return found == hooked_.end() ? tensor : found->second;
  }

  std::map<std::pair<const Node*, int64_t>, Node*> elements_;
  NodeMap hooked_;
};

void pull_back_primitive(const Builder& builder, const Node* call, Node* out, Node* dout,
                         const NodeSet& active, Adjoints& adjoints) {
  const Registry& registry = Registry::instance();
  const NodeSpan inputs = arguments_of(call);
  std::vector<bool> needs(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    needs[i] = active.contains(call->operand(i)) && registry.carries(call, i);
  }
  if (std::ranges::count(needs, true) == 0) return;
  const Nodes gradients = registry.bprop(builder, *call->primitive(), inputs, out, dout, needs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!needs[i]) continue;
    adjoints.add(call->operand(i), gradients[i]);
    // Summing now, as eager does, frees each part early. Tuples wait, to be summed by element.
    if (call->operand(i)->type.tensor()) adjoints.total(call->operand(i));
  }
}

}  // namespace

Nodes KTransform::pull_back(const Builder& where, NodeSpan calls, std::span<const Seed> seeds,
                            NodeSpan wrt) const {
  const NodeSet active = active_nodes(calls, wrt);
  const Results results(calls);
  Builder builder = where;
  Adjoints adjoints(builder);
  for (const Seed& seed : seeds) adjoints.add(seed.value, seed.dout);

  for (Node* call : std::views::reverse(calls)) {
    if (!active.contains(call)) continue;
    builder.origin = {call->origin.file, call->origin.line, Role::Backward, 0, where.origin.order};
    Node* dout = adjoints.total(call);
    if (dout->type.is(Kind::Zero)) continue;
    if (!call->primitive()) throw Unsupported("a gradient through this call", call->origin);
    if (!is_control(call)) {
      pull_back_primitive(builder, call, results.of(builder, call), dout, active, adjoints);
    } else if (checkpoints_.contains(call)) {
      pull_back_checkpoint(builder, call, results.of(builder, call), dout, adjoints);
    } else if (has_residuals(call)) {  // Otherwise it is active only by being one of `wrt`.
      pull_back_graphs(builder, call, results.of(builder, call), dout, adjoints);
    }
  }
  Nodes gradients;
  for (const Node* node : wrt) gradients.push_back(adjoints.total(node));
  return gradients;
}

const KTransform::Callee& KTransform::transform_bodies(const Node* call,
                                                       std::vector<bool> is_active) {
  const std::vector<Graph*> bodies = bodies_of(call);
  const auto [entry, is_new] = callees_.try_emplace({bodies[0], is_active});
  Callee& callee = entry->second;
  if (!is_new) return callee;

  // Registered before it is filled in, so that recursion finds it. Until then it reads everything.
  const size_t count = is_active.size();
  callee = {std::move(is_active), std::vector(count, true)};
  for (Graph* body : bodies) {
    callee.forward.push_back(copy_own_calls(body, "K_" + body->name));
    callee.backward.push_back(body->module->add_graph("back_" + body->name));
    callee.backward.back()->output = body->module->constant(None{});
  }
  std::vector<bool> is_read(count);
  std::vector<bool> is_saved(count, true);
  for (size_t i = 0; i < bodies.size(); ++i) {
    const std::vector<bool> by_body =
        transform_body(*this, {callee.forward[i], callee.backward[i], call->primitive()->op},
                       callee.is_active, is_read);
    for (size_t j = 0; j < count; ++j) is_saved[j] = is_saved[j] && by_body[j];
  }
  callee.is_read = std::move(is_read);
  callee.is_saved = std::move(is_saved);
  return callee;
}

Nodes KTransform::saved_by_rules(const Node* call) const {
  if (!has_residuals(call)) return {};
  const std::vector<bool>& is_saved = calls_.at(call)->is_saved;
  // A loop has gained its residuals as a last carry.
  const size_t added = call->calls(Op::Loop) ? call->type.elements().size() - 1 : is_saved.size();
  Nodes saved;
  for (size_t i = 0; i < is_saved.size(); ++i) {
    if (is_saved[i]) saved.push_back(passed_by(call)[i < added ? i : i + 1]->current());
  }
  return saved;
}

void KTransform::add_residuals(NodeSpan calls, const NodeSet& active) {
  for (Node* call : calls) {
    if (!is_control(call) || !active.contains(call)) continue;
    const size_t carries = call->calls(Op::Loop) ? call->type.elements().size() : 0;
    std::vector<bool> is_active;
    for (Node* argument : passed_by(call)) {
      is_active.push_back(active.contains(argument->current()));
    }
    if (carries > 0) {
      // A carry that starts with no gradient may gain one on any trip.
      std::copy_n(active_results(call, is_active).begin(), carries, is_active.begin());
    }
    if (is_checkpointed(call)) {
      checkpoints_.emplace(call, transform_checkpoint(call, std::move(is_active)));
      continue;
    }
    const Callee& callee = *(calls_[call] = &transform_bodies(call, std::move(is_active)));
    Module& module = *call->graph->module;
    for (size_t i = 0; i < callee.forward.size(); ++i) {
      call->inputs[first_body(call) + i] = module.constant(callee.forward[i]);
    }
    if (carries > 0) {
      const auto position = static_cast<ptrdiff_t>(first_argument(call) + carries);
      call->inputs.insert(call->inputs.begin() + position, module.constant(Zero{}));
    }
    add_result_type(call, residuals_type());
  }
}

void KTransform::pull_back_graphs(const Builder& builder, const Node* call, Node* out, Node* dout,
                                  Adjoints& adjoints) const {
  const Callee& callee = *calls_.at(call);
  const size_t results = call->type.elements().size() - 1;
  const size_t carries = call->calls(Op::Loop) ? results : 0;
  Nodes arguments;
  for (Node* argument : passed_by(call)) arguments.push_back(argument->current());
  if (carries > 0) arguments.erase(arguments.begin() + static_cast<ptrdiff_t>(carries));
  Node* residuals = builder.item(out, results);

  Nodes operands(call->inputs.begin() + 1,
                 call->inputs.begin() + static_cast<ptrdiff_t>(first_body(call)));
  Module& module = *builder.graph->module;
  for (Graph* body : callee.backward) {
    // The optimiser will edit it, which it must not do to another module's graph.
    operands.push_back(module.constant(body->module == &module ? body : clone(body, module)));
  }
  std::vector<Type> types;
  if (carries > 0) {
    Node* size = builder.call(Op::ListSize, {residuals});
    operands.insert(operands.end(), {builder.call("num.lt", {builder.constant(0), size}), size});
    types = {Kind::Bool, Kind::Int};
  }
  const size_t first_gradient = types.size();
  for (size_t i = 0; i < results; ++i) operands.push_back(builder.item(dout, i));
  for (size_t i = 0; i < arguments.size(); ++i) {
    types.push_back((i < carries ? call->type.elements()[i] : arguments[i]->type).sensitivity());
    if (i < carries) continue;
    operands.push_back(callee.is_active[i] ? adjoints.take(arguments[i]) : builder.zero());
  }
  operands.push_back(residuals);
  for (size_t i = carries; i < arguments.size(); ++i) {
    operands.push_back(callee.is_read[i] ? arguments[i] : builder.zero());
  }

  Node* gradients = builder.call(call->primitive(), operands, Type::tuple(std::move(types)));
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!callee.is_active[i] || arguments[i]->is_constant()) continue;
    adjoints.add(arguments[i], builder.item(gradients, first_gradient + i));
  }
}

}  // namespace anf
