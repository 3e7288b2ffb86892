// The gradient that has been summed so far for each of forward's nodes, within one backward graph.
#pragma once

#include "ops/builder.h"

namespace anf {

class Adjoints {
 public:
  // Sums are built where `builder` stands when they are asked for.
  explicit Adjoints(const Builder& builder) : builder_(builder) {}

  void add(const Node* primal, Node* sensitivity);

  // The structural sum of what has been added, or zero.
  Node* total(const Node* primal);

  // The total, for a caller that will add to it in place, and hand back the sum.
  Node* take(const Node* primal);

 private:
  Node* sum(Nodes terms, const Type& type) const;

  const Builder& builder_;
  std::unordered_map<const Node*, Nodes> terms_;
};

}  // namespace anf
