// How a gradient rule is written: one formula for each input, under the input's own name.
//
//   rules.define("div.Tensor")
//       .wrt("self", [](Bprop& g) { return g.dout / conj(g["other"]); })
//       .wrt("other", [](Bprop& g) { return -g.dout * conj(g.out / g["other"]); });
//
// Only the formulas that are needed run, and only what they read is saved. Each result is then
// summed over broadcast dimensions, made real if its input is, and cast to its input's dtype.
//
// A formula must be linear in `dout`: at run time an absent `dout` makes every call that reads it
// absent too. Every operator that it calls needs a rule, or the next order falls back.
#pragma once

#include <functional>

#include "composite/multitype.h"
#include "ops/expr.h"

namespace anf {

// What a formula sees.
class Bprop {
 public:
  Bprop(const Builder& builder, const Primitive& primitive, NodeSpan inputs, Node* out, Node* dout,
        std::vector<bool> needs);

  Expr operator[](std::string_view input) const;
  bool has(std::string_view input) const { return primitive.position(input) >= 0; }
  bool needs(std::string_view input) const;
  Expr constant(const Operand& value) const { return value.in(out.builder()); }
  Expr absent() const { return constant(Zero{}); }

  // Of an operator with several results, dout[i] may be absent on its own. Combine such terms
  // with accumulate(), or read them through this, which gives real zeros.
  Expr dense_dout(size_t i) const { return materialize(dout[i], out[i]); }

  const Primitive& primitive;
  NodeSpan inputs;
  Expr out;
  Expr dout;
  std::vector<bool> needed;  // For each input.

 private:
  size_t position(std::string_view input) const;
};

class Rule {
 public:
  // For a list of tensors it gives a list.
  using Formula = std::function<Expr(Bprop&)>;
  // Gives one gradient for each name. Those that aren't needed may be anything.
  using JointFormula = std::function<std::vector<Expr>(Bprop&)>;
  using Names = std::vector<std::string_view>;

  // A name that an operator lacks, or that is no tensor there, is ignored, so that one rule can
  // serve several overloads. A tensor input that needs a gradient and is named nowhere falls back.
  Rule& wrt(std::string_view input, Formula formula);
  Rule& wrt_all(Names inputs, JointFormula formula);
  // No gradient flows to these inputs, though they may be floating tensors.
  Rule& constant_in(const Names& inputs);
  // Of several results, only these have a gradient.
  Rule& only_results(std::vector<size_t> results);

  bool is_constant_in(std::string_view input) const;
  bool differentiates_result(size_t result) const;

  // One gradient for each input, as the formulas give it. Throws NotCovered if one is missing.
  Nodes apply(Bprop& bprop) const;

 private:
  std::vector<std::pair<Names, JointFormula>> formulas_;
  Names constants_;
  std::optional<std::vector<size_t>> results_;
};

}  // namespace anf
