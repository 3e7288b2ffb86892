#pragma once

#include "composite/meta_graph.h"

namespace anf {

// (f, weights, args...) -> the gradient of f's first argument. With `get_all`, of every argument;
// with `get_by_list`, of the weights, which f captures; with both, (arguments, weights). With
// `sens_param`, the last argument is dout, which is otherwise ones. Unused inputs get zeros.
class GradOperation : public MetaGraph {
 public:
  struct Flags {
    bool get_all = false;
    bool get_by_list = false;
    bool sens_param = false;
  };

  explicit GradOperation(Flags flags) : flags_(flags) {}

  Node* emit(const Builder& builder, NodeSpan arguments) const override;
  std::string name() const override { return "grad"; }

 private:
  Flags flags_;
};

}  // namespace anf
