// The derivatives of an element-wise call with respect to its operands, to any order.
//
// They come from the registry's rules. K is applied to a copy of the call on 0-d tensors, once for
// each order, and the result is then copied back onto the real operands, which it broadcasts.
#pragma once

#include "transforms/taylor/algebra.h"

namespace anf::taylor {

class Slopes {
 public:
  // Positions among the call's operands, sorted. {0, 0} is the second derivative in the first.
  using Positions = std::vector<int>;

  Slopes(Algebra& algebra, Node* call);

  // False where the rules give no gradient, as for a sum's second derivative.
  bool has(const Positions& positions) { return !scalar(positions)->type.is(Kind::Zero); }
  Scaled of(const Positions& positions) { return algebra_.factored(real(scalar(positions))); }

 private:
  Node* scalar(const Positions& positions);
  const Terms& real(Node* scalar);
  std::optional<Terms> real_arithmetic(const Node* scalar);
  Node* real_call(const Node* scalar);

  Algebra& algebra_;
  const TensorType& type_;
  Builder builder_;  // Of the 0-d copy.
  Nodes operands_;
  std::map<Positions, Node*> scalars_;
  std::unordered_map<const Node*, Terms> real_;
};

}  // namespace anf::taylor
