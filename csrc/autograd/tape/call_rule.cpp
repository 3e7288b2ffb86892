#include "autograd/tape/call_rule.h"

#include <atomic>

#include "ir/manager.h"
#include "opt/passes.h"
#include "transforms/rules/registry.h"

namespace anf::tape {
namespace {

std::atomic<int64_t> next_id = 0;

Nodes parts_of(const Builder& builder, Node* value) {
  return value->type.is(Kind::Tuple) ? builder.items(value) : Nodes{value};
}

// Stands for a call whose type is known, only so that the registry can be asked about it.
Node* typed_call(const Builder& builder, const Primitive* callee, Nodes operands, Type type) {
  operands.insert(operands.begin(), builder.constant(callee));
  Node* call = builder.graph->add_call(std::move(operands));
  call->type = std::move(type);
  return call;
}

bool is_plain_call(const Node* call) {
  return call->primitive() && !call->primitive()->has_effect && !call->calls(Op::Callback) &&
         !call->calls(Op::Fail);
}

}  // namespace

CallRule::CallRule(const Observed& call, std::shared_ptr<Host> host)
    : id(next_id++), module_(std::move(host)), graph_(module_.add_graph("rule")) {
  is_covered = build(call);
}

bool CallRule::build(const Observed& observed) {
  const Registry& registry = Registry::instance();
  const Builder builder(graph_, {.role = Role::Backward});
  const Outline outline(builder, observed);
  const Nodes leaves = graph_->parameters;
  NodeSet active;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!outline.requires_grad[i]) continue;
    active.insert(leaves[i]);
    (i < observed.argument_leaves ? inputs : outputs).push_back(i);
  }
  const auto is_active = [&](const Node* node) { return active.contains(node); };
  Node* call = typed_call(builder, &observed.primitive, outline.arguments, outline.out->type);

  // The next order reaches a result through PyTorch's history of it, so the two must agree.
  const bool has_several = outline.out->type.is(Kind::Tuple);
  Nodes douts = parts_of(builder, outline.out);
  for (int64_t i = 0; Node*& part : douts) {
    const Node* read =
        typed_call(builder, primitive(Op::GetItem), {call, builder.constant(i++)}, part->type);
    if (has_several && registry.carries(read, 0) != is_active(part)) return false;
    const Type type = has_several ? part->type.sensitivity() : part->type.sensitivity().not_zero();
    part = is_active(part) ? graph_->add_parameter("dout", type) : builder.zero();
  }

  std::vector<bool> needs;
  for (size_t i = 0; i < outline.arguments.size(); ++i) {
    needs.push_back(std::ranges::any_of(parts_of(builder, outline.arguments[i]), is_active) &&
                    registry.carries(call, i));
  }
  const Nodes found = registry.bprop(builder, observed.primitive, outline.arguments, outline.out,
                                     has_several ? builder.tuple(douts) : douts[0], needs);
  Nodes gradients;
  for (size_t i = 0; i < found.size(); ++i) {
    const Nodes parts = parts_of(builder, outline.arguments[i]);
    for (size_t j = 0; j < parts.size(); ++j) {
      if (!is_active(parts[j])) continue;
      gradients.push_back(parts[j] == outline.arguments[i] ? found[i] : builder.item(found[i], j));
    }
  }
  graph_->output = builder.tuple(std::move(gradients));
  optimize(graph_);

  const Manager manager(graph_);
  calls_ = manager.calls(graph_);
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!manager.uses(leaves[i]).empty()) reads.push_back(i);
  }
  std::erase_if(graph_->parameters, [&](const Node* parameter) {
    return manager.uses(parameter).empty() && std::ranges::count(leaves, parameter) > 0;
  });
  return !outputs.empty() && std::ranges::all_of(calls_, is_plain_call);
}

Nodes CallRule::emit(const Builder& builder, NodeSpan arguments) const {
  NodeMap copies;
  for (size_t i = 0; i < arguments.size(); ++i) copies[graph_->parameters[i]] = arguments[i];
  const auto copy_of = [&](const Node* node) {
    return node->is_constant() ? builder.constant(node->value) : copies.at(node);
  };
  for (const Node* call : calls_) {
    Nodes operands;
    for (const Node* operand : call->operands()) operands.push_back(copy_of(operand));
    copies[call] = builder.call(call->primitive(), std::move(operands), call->declared);
  }
  return builder.items(copy_of(graph_->output));
}

}  // namespace anf::tape
