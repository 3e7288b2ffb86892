#include "transforms/rules/registry.h"

#include <algorithm>

#include "transforms/rules/cut.h"
#include "transforms/rules/rules.h"
#include "transforms/rules/unbroadcast.h"

namespace anf {
namespace {

Bprop unpack(const Builder& builder, NodeSpan arguments) {
  const NodeSpan extra = arguments.last(4);
  std::vector<bool> needs;
  for (const Value& need : *extra[2]->value.tuple()) needs.push_back(need == true);
  return {builder,
          **extra[3]->value.as<const Primitive*>(),
          arguments.first(arguments.size() - extra.size()),
          extra[0],
          extra[1],
          std::move(needs)};
}

}  // namespace

const Registry& Registry::instance() {
  static const Registry* const registry = [] {
    using namespace rules;
    auto* all = new Registry();
    for (auto* define :
         {define_structure, define_factories, define_arithmetic, define_elementary, define_special,
          define_reductions, define_views, define_indexing, define_sorting, define_products,
          define_activations, define_normalization, define_convolution, define_pooling,
          define_attention, define_losses, define_linalg, define_fft}) {
      define(*all);
    }
    return all;
  }();
  return *registry;
}

Registry::Entry& Registry::entry(std::string_view name) {
  const std::string key(name);
  return entries_.try_emplace(key, Entry{MultitypeFuncGraph("the rule of " + key)}).first->second;
}

const Registry::Entry* Registry::find(const Primitive& primitive) const {
  const auto found = entries_.find(primitive.name);
  return found == entries_.end() ? nullptr : &found->second;
}

Rule& Registry::define(std::string_view name, const MultitypeFuncGraph::Signature& signature) {
  return define(std::initializer_list<std::string_view>{name}, signature);
}

Rule& Registry::define(std::initializer_list<std::string_view> names,
                       const MultitypeFuncGraph::Signature& signature) {
  Rule& rule = rules_.emplace_back();
  const auto body = [&rule](const Builder& builder, NodeSpan arguments) {
    Bprop g = unpack(builder, arguments);
    Nodes gradients = rule.apply(g);
    for (size_t i = 0; i < gradients.size(); ++i) {
      gradients[i] = unbroadcast_and_cast({builder, gradients[i]}, {builder, g.inputs[i]}).node();
    }
    return builder.tuple(std::move(gradients));
  };
  for (std::string_view name : names) {
    entry(name).overloads.add(signature, body);
    entry(name).rule = &rule;
  }
  return rule;
}

void Registry::define_meta(Op op, MetaRule rule) {
  entry(primitive(op)->name).overloads.add({}, [rule](const Builder& builder, NodeSpan arguments) {
    Bprop g = unpack(builder, arguments);
    return builder.tuple(rule(g));
  });
}

void Registry::not_differentiable(std::initializer_list<std::string_view> names) {
  for (std::string_view name : names) entry(name).differentiable = false;
}

bool Registry::covers(const Primitive& primitive) const {
  return find(primitive.writes ? *functional_form(primitive) : primitive) != nullptr;
}

std::vector<std::string> Registry::differentiable() const {
  std::vector<std::string> names;
  for (const auto& [name, known] : entries_) {
    if (known.rule) names.push_back(name);
  }
  return names;
}

bool Registry::carries(const Node* call, size_t operand) const {
  if (!call->type.can_have_gradient() || !call->operand(operand)->type.can_have_gradient()) {
    return false;
  }
  const Primitive* primitive = call->primitive();
  if (!primitive) return true;
  switch (primitive->op) {
    case Op::Aten:
      break;
    case Op::GetItem: {
      const Primitive* source = call->operand(0)->primitive();
      const Entry* known = source && source->results > 1 ? find(*source) : nullptr;
      const auto index = call->operand(1)->type.integer();
      return !known || !known->rule || !index || known->rule->differentiates_result(*index);
    }
    case Op::After:
    case Op::Materialize:
      return operand == 0;
    case Op::Stop:
      return false;
    case Op::Attach:
      return operand == 1;
    case Op::Switch:
      return operand > 0;
    case Op::WithRule:
      return operand == 2;
    default:
      return true;
  }
  const Entry* known = find(*primitive);
  if (known && !known->differentiable) return false;
  return !known || !known->rule->is_constant_in(primitive->arguments[operand].name);
}

Nodes Registry::bprop(const Builder& builder, const Primitive& primitive, NodeSpan inputs,
                      Node* out, Node* dout, const std::vector<bool>& needs) const {
  std::string problem = "the derivative of " + primitive.name + " is not implemented";
  if (const Entry* known = find(primitive)) {
    Nodes arguments(inputs.begin(), inputs.end());
    arguments.insert(arguments.end(),
                     {out, dout, Operand(needs).in(builder).node(), builder.constant(&primitive)});
    try {
      return builder.items(known->overloads.emit(builder, arguments));
    } catch (const NotCovered& gap) {
      problem += " here: " + gap.reason;
    } catch (const TypeError& gap) {
      if (primitive.op != Op::Aten) throw;
      problem += " here: " + gap.reason;
    }
  }
  // Running a random operator again would draw again.
  const bool can_rerun = primitive.op == Op::Aten && !primitive.in_place && !primitive.is_random;
  Host* host = builder.graph->module->host().get();
  const auto native = host && can_rerun ? host->native(primitive, builder.origin) : nullptr;
  return native ? bprop_cut(builder, *native, inputs, out, dout, needs)
                : fake_bprop(builder, problem, inputs, dout, needs);
}

}  // namespace anf
