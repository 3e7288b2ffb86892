#include "transforms/rules/rule.h"

#include <algorithm>

namespace anf {

Bprop::Bprop(const Builder& builder, const Primitive& primitive, NodeSpan inputs, Node* out,
             Node* dout, std::vector<bool> needs)
    : primitive(primitive),
      inputs(inputs),
      out(builder, out),
      dout(builder, dout),
      needed(std::move(needs)) {}

size_t Bprop::position(std::string_view input) const {
  if (!has(input)) throw Error(primitive.name + " has no input named " + std::string(input));
  return primitive.position(input);
}

Expr Bprop::operator[](std::string_view input) const {
  return {out.builder(), inputs[position(input)]->current()};
}

bool Bprop::needs(std::string_view input) const { return has(input) && needed[position(input)]; }

Rule& Rule::wrt(std::string_view input, Formula formula) {
  return wrt_all({input},
                 [formula = std::move(formula)](Bprop& g) { return std::vector{formula(g)}; });
}

Rule& Rule::wrt_all(Names inputs, JointFormula formula) {
  formulas_.emplace_back(std::move(inputs), std::move(formula));
  return *this;
}

Rule& Rule::constant_in(const Names& inputs) {
  constants_.insert(constants_.end(), inputs.begin(), inputs.end());
  return *this;
}

Rule& Rule::only_results(std::vector<size_t> results) {
  results_ = std::move(results);
  return *this;
}

bool Rule::is_constant_in(std::string_view input) const {
  return std::ranges::find(constants_, input) != constants_.end();
}

bool Rule::differentiates_result(size_t result) const {
  return !results_ || std::ranges::find(*results_, result) != results_->end();
}

Nodes Rule::apply(Bprop& g) const {
  Nodes gradients(g.inputs.size());
  for (const auto& [names, formula] : formulas_) {
    if (std::ranges::none_of(names, [&](std::string_view name) { return g.needs(name); })) continue;
    const std::vector<Expr> results = formula(g);
    for (size_t i = 0; i < names.size(); ++i) {
      if (g.needs(names[i])) gradients[g.primitive.position(names[i])] = results.at(i).node();
    }
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i]) continue;
    if (g.needed[i]) throw NotCovered("it has no formula for " + g.primitive.arguments[i].name);
    gradients[i] = g.absent().node();
  }
  return gradients;
}

}  // namespace anf
