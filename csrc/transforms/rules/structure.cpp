// Rules for the IR's own primitives. Those that K emits are here too, so K can be applied again.
#include "composite/sensitivity.h"
#include "ir/clone.h"
#include "ops/infer.h"
#include "transforms/rules/cut.h"
#include "transforms/rules/rules.h"
#include "transforms/rules/unbroadcast.h"

namespace anf::rules {
namespace {

// The gradients of the leading inputs, then zeros.
Nodes results(const Bprop& g, Operands gradients) {
  Nodes nodes;
  for (const Operand& gradient : gradients) nodes.push_back(gradient.in(g.out.builder()).node());
  nodes.resize(g.inputs.size(), g.absent().node());
  return nodes;
}

Nodes make_tuple(Bprop& g) {
  Nodes gradients;
  for (size_t i = 0; i < g.inputs.size(); ++i) gradients.push_back(g.dout[i].node());
  return gradients;
}

Expr placed(Bprop& g) {
  return call("place", {g["index"], g.dout, static_cast<int64_t>(g["tuple"].length())});
}

Nodes branch(Bprop& g) {
  const Expr condition = g["condition"];
  return results(g, {Zero{}, call("switch", {condition, g.dout, Zero{}}),
                     call("switch", {condition, Zero{}, g.dout})});
}

Expr gradient_in(Bprop& g, const Operand& key, const Node* value) {
  const Builder& builder = g.out.builder();
  return {builder, builder.call(Op::EnvGet, {g.dout.node(), key.in(builder).node()},
                                value->type.sensitivity())};
}

// A closure's gradient is an env, which has each capture's at that capture's position.
Nodes closure(Bprop& g) {
  Nodes gradients;
  for (int64_t i = 0; i < std::ssize(g.inputs); ++i) {
    gradients.push_back((g.needed[i] ? gradient_in(g, i, g.inputs[i]) : g.absent()).node());
  }
  return gradients;
}

Nodes env_set(Bprop& g) {
  return results(g, {g.dout, Zero{}, gradient_in(g, g["key"], g["value"].node())});
}

// Whether any of a tuple of gradients is there. It is a constant if their types say so.
Node* any_present(const Builder& builder, Node* douts) {
  const Nodes parts = builder.items(douts);
  Node* found = builder.constant(false);
  for (Node* part : parts) {
    if (part->type.is(Kind::Zero)) continue;
    if (!part->type.maybe_zero()) return builder.constant(true);
    Node* present = builder.call(Op::Present, {builder.tuple({part}), builder.constant(0)});
    found = found->is_constant() ? present : builder.call("num.or", {found, present});
  }
  return found;
}

// The rule takes (saved..., values..., douts...). It reads the values from `out`, so that its own
// gradient comes back through the rule.
//
// A user's rule need not be linear in its douts. So on a path where none arrives, it must give
// nothing, and not what it makes of zeros.
Nodes with_rule(Bprop& g) {
  const Builder& builder = g.out.builder();
  // A copy, since the optimiser will edit it, and it may belong to another module.
  Graph* rule = clone(g["rule"].node()->as_graph(), *builder.graph->module);
  Nodes operands = builder.items(g["saved"].node());
  for (Node* value : builder.items(g.out.node())) operands.push_back(value);
  for (Node* dout :
       builder.items(fill_zeros()->emit(builder, Nodes{g.dout.node(), g.out.node()}))) {
    operands.push_back(dout);
  }
  Node* gradients = builder.apply(builder.constant(rule), std::move(operands), rule->output->type);
  Nodes fitted = check_bprop({builder, gradients}, g["inputs"], rule->name);
  Node* is_needed = any_present(builder, g.dout.node());
  for (Node*& gradient : fitted) {
    if (is_needed->is_constant() || gradient->is_constant()) continue;
    gradient = builder.call(Op::Switch, {is_needed, gradient, builder.zero()});
  }
  return results(g, {Zero{}, Zero{}, Expr(builder, builder.tuple(std::move(fitted)))});
}

Nodes callback(Bprop& g) {
  const auto function = g["function"].type().constant()->object<Callback>();
  Nodes gradients = bprop_cut(g.out.builder(), *function, g.inputs.subspan(1), g.out.node(),
                              g.dout.node(), {g.needed.begin() + 1, g.needed.end()});
  gradients.insert(gradients.begin(), g.absent().node());
  return gradients;
}

// Entries past a list's end may reach its gradient, where nothing reads them.
Nodes list_add(Bprop& g) {
  const Builder& builder = g.out.builder();
  const Type added = Type::tuple(types_of(g.inputs.subspan(2)));
  Node* count = builder.constant(static_cast<int64_t>(added.elements().size()));
  Nodes gradients = builder.items(
      builder.call(Op::ListGet, {g.dout.node(), g["index"].node(), count}, gradient_types(added)));
  gradients.insert(gradients.begin(), {g.dout.node(), builder.zero()});
  return gradients;
}

Nodes list_get(Bprop& g) {
  const Builder& builder = g.out.builder();
  Nodes operands = {builder.zero(), g["index"].node()};
  for (size_t i = 0; i < g.out.length(); ++i) operands.push_back(g.dout[i].node());
  return results(g, {Expr(builder, builder.call(Op::ListAdd, std::move(operands)))});
}

Nodes list_unbind(Bprop& g) {
  const Builder& builder = g.out.builder();
  const Nodes operands = {g.dout.node(), g["dim"].node(),
                          Operand(g["self"].sizes()).in(builder).node()};
  return results(
      g, {Expr(builder, builder.call(Op::ListStack, operands, g["self"].type().sensitivity()))});
}

}  // namespace

void define_structure(Registry& rules) {
  rules.define_meta(Op::ListAdd, list_add);
  rules.define_meta(Op::ListGet, list_get);
  rules.define_meta(Op::ListUnbind, list_unbind);
  rules.define_meta(Op::ListStack,
                    [](Bprop& g) { return results(g, {call("list_unbind", {g.dout, g["dim"]})}); });
  rules.define_meta(Op::Tuple, make_tuple);
  rules.define_meta(Op::GetItem, [](Bprop& g) { return results(g, {placed(g)}); });
  rules.define_meta(Op::Switch, branch);
  rules.define_meta(Op::Place, [](Bprop& g) {
    return results(g, {Zero{}, call("getitem", {g.dout, g["index"]})});
  });
  rules.define_meta(Op::After, [](Bprop& g) { return results(g, {g.dout}); });
  rules.define_meta(Op::Closure, closure);
  rules.define_meta(Op::EnvSet, env_set);
  rules.define_meta(Op::EnvGet, [](Bprop& g) {
    return results(g, {call("env_set", {Zero{}, g["key"], g.dout})});
  });
  rules.define_meta(Op::Accumulate, [](Bprop& g) { return results(g, {g.dout, g.dout}); });
  rules.define_meta(Op::Materialize, [](Bprop& g) { return results(g, {g.dout}); });
  rules.define_meta(Op::Attach, [](Bprop& g) { return results(g, {Zero{}, g.dout}); });
  rules.define_meta(Op::WithRule, with_rule);
  rules.define_meta(Op::Callback, callback);
  rules.define_meta(Op::Fail, [](Bprop& g) {
    return fake_bprop(g.out.builder(), g["message"].text(), g.inputs, g.dout.node(), g.needed);
  });
}

}  // namespace anf::rules
