// The sensitivities of primal nodes within one backward graph.
#pragma once

#include "ops/builder.h"

namespace anf {

class Adjoints {
 public:
  // Sums are built where `builder` stands when they are asked for.
  explicit Adjoints(const Builder& builder) : builder_(builder) {}

  void credit(const Node* primal, Node* sensitivity);

  // The structural sum of what has been credited, or zero.
  Node* total(const Node* primal);

  // The total, for a caller that will add to it and credit the sum.
  Node* take(const Node* primal);

  // The dout hole: stands for the total while credits are still coming, until patch().
  Node* hole(const Node* primal);
  void patch();

 private:
  struct Adjoint {
    Nodes credits;
    Node* hole = nullptr;
  };

  Node* sum(Nodes credits, const Type& type) const;

  const Builder& builder_;
  std::unordered_map<const Node*, Adjoint> adjoints_;
  std::vector<const Node*> with_holes_;
};

}  // namespace anf
