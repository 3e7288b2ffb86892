// Expands the IR's `grad` primitive, which each of these is recorded as: `torch.autograd.grad`,
// `torch.func.grad`, and our own `grad`, `vjp` and `GradOperation`.
#pragma once

#include "composite/meta_graph.h"

namespace anf {

// (ys, xs, douts) -> the gradient of each x, or zero. A dout that is none stands for ones. An x may
// be an argument, a weight or an intermediate.
class GradOperation : public MetaGraph {
 public:
  // `calls` are those that lead to the ys, in the order that they run.
  explicit GradOperation(Nodes calls) : calls_(std::move(calls)) {}

  Node* emit(const Builder& builder, NodeSpan arguments) const override;
  std::string name() const override { return "grad"; }

 private:
  Nodes calls_;
};

}  // namespace anf
