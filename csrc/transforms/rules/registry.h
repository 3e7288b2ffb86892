// The gradient rules of all primitives.
#pragma once

#include <map>

#include "transforms/rules/rule.h"

namespace anf {

class Registry {
 public:
  // Every built-in rule. It never changes once built.
  static const Registry& instance();

  // One rule for all of these operators. With a signature it is an overload, which applies where
  // the leading operands have those types. An operator's overloads must agree on `constant_in`
  // and `only_results`.
  Rule& define(std::string_view name, const MultitypeFuncGraph::Signature& signature = {});
  Rule& define(std::initializer_list<std::string_view> names,
               const MultitypeFuncGraph::Signature& signature = {});

  // A rule that handles any number of operands itself, and whose results are taken as they are.
  using MetaRule = Nodes (*)(Bprop&);
  void define_meta(Op op, MetaRule rule);

  // These have floating inputs or results, but no gradient.
  void not_differentiable(std::initializer_list<std::string_view> names);

  bool covers(const Primitive& primitive) const;
  // The primitives that have formulas.
  std::vector<std::string> differentiable() const;

  // Whether a gradient can flow from a call's result back to its operand.
  bool carries(const Node* call, size_t operand) const;

  // The rule's results for a call with these inputs: one sensitivity for each. Without a rule that
  // covers the call, PyTorch is asked (BpropCut), and failing that the gradient raises if it is
  // ever computed (FakeBprop).
  Nodes bprop(const Builder& builder, const Primitive& primitive, NodeSpan inputs, Node* out,
              Node* dout, const std::vector<bool>& needs) const;

 private:
  struct Entry {
    // Takes (inputs..., out, dout, needs, primitive), and gives a tuple.
    MultitypeFuncGraph overloads;
    const Rule* rule = nullptr;  // Any one of them.
    bool differentiable = true;
  };

  Entry& entry(std::string_view name);
  const Entry* find(const Primitive& primitive) const;

  std::deque<Rule> rules_;
  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace anf
