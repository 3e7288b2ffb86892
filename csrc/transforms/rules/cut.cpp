#include "transforms/rules/cut.h"

#include "composite/sensitivity.h"

namespace anf {
namespace {

// A zero among several results would absorb the whole call, so none may be left.
Node* dense_dout(const Builder& builder, Node* dout, Node* out) {
  if (!out->type.is(Kind::Tuple)) return dout;
  Nodes parts;
  for (size_t i = 0; i < out->type.elements().size(); ++i) {
    Node* part = builder.item(dout, i);
    if (part->type.maybe_zero()) {
      part = builder.call(Op::Materialize, {part, builder.constant(None{})});
    }
    parts.push_back(part);
  }
  return builder.tuple(std::move(parts));
}

}  // namespace

Nodes bprop_cut(const Builder& builder, const Callback& function, NodeSpan inputs, Node* out,
                Node* dout, const std::vector<bool>& needs) {
  Nodes operands = {builder.constant(Value(function.vjp(needs)))};
  std::vector<Type> results;
  for (size_t i = 0; i < inputs.size(); ++i) {
    operands.push_back(inputs[i]);
    results.push_back(needs[i] ? inputs[i]->type.sensitivity() : Kind::Zero);
  }
  operands.push_back(dense_dout(builder, dout, out));
  return builder.items(builder.call(Op::Callback, std::move(operands), Type::tuple(results)));
}

Nodes fake_bprop(const Builder& builder, const std::string& problem, NodeSpan inputs, Node* dout,
                 const std::vector<bool>& needs) {
  Nodes gradients(inputs.size(), builder.zero());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!needs[i]) continue;
    // Any one part of dout is enough to need it.
    for (Node* part : dout->type.is(Kind::Tuple) ? builder.items(dout) : Nodes{dout}) {
      Node* failure =
          builder.call(Op::Fail, {builder.constant(problem), part}, inputs[i]->type.sensitivity());
      gradients[i] = add_sensitivities(builder, gradients[i], failure);
    }
  }
  return gradients;
}

}  // namespace anf
