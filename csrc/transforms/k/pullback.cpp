#include "transforms/k/pullback.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "ops/infer.h"
#include "transforms/k/adjoint.h"
#include "transforms/k/taping.h"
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

}  // namespace

Nodes pull_back(const Builder& where, NodeSpan calls, std::span<const Seed> seeds, NodeSpan wrt,
                const Tapes* tapes) {
  const Registry& registry = Registry::instance();
  const auto active = active_nodes(calls, wrt);
  const Results results(calls);
  Builder builder = where;
  Adjoints adjoints(builder);
  for (const Seed& seed : seeds) adjoints.credit(seed.value, seed.dout);

  for (Node* call : std::views::reverse(calls)) {
    if (!active.contains(call)) continue;
    builder.origin = {call->origin.file, call->origin.line, Role::Backward, 0, where.origin.order};
    Node* dout = adjoints.total(call);
    if (dout->type.is(Kind::Zero)) continue;
    if (!call->primitive() || (is_control(call) && !tapes)) {
      throw Unsupported("a gradient through control flow", call->origin);
    }
    if (is_control(call)) {
      // A target of the gradient is active without having been computed from one.
      if (tapes->has(call))
        tapes->pull_back(builder, call, results.of(builder, call), dout, adjoints);
      continue;
    }

    const NodeSpan inputs = arguments_of(call);
    std::vector<bool> needs(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      needs[i] = active.contains(call->operand(i)) && registry.carries(call, i);
    }
    if (std::ranges::count(needs, true) == 0) continue;
    const Nodes gradients =
        registry.bprop(builder, *call->primitive(), inputs, results.of(builder, call), dout, needs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!needs[i]) continue;
      adjoints.credit(call->operand(i), gradients[i]);
      // Summing now, as eager does, frees each part early. Tuples wait, to be summed by element.
      if (call->operand(i)->type.tensor()) adjoints.total(call->operand(i));
    }
  }
  Nodes gradients;
  for (const Node* node : wrt) gradients.push_back(adjoints.total(node));
  return gradients;
}

}  // namespace anf
