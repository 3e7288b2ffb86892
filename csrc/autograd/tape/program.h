// A stretch of a tape's backward, compiled.
#pragma once

#include "autograd/versions.h"
#include "pipeline/function.h"

namespace anf::tape {

class Program : public std::enable_shared_from_this<Program> {
 public:
  // The graph is typed and optimised, and returns a tuple of gradients.
  Program(Graph* graph, vm::Tier tier);

  // In grad mode the results get a node, whose own graph is built only if backward reaches it.
  torch::autograd::variable_list run(std::vector<IValue> arguments) const;

  // (arguments..., the douts that are defined...) -> a gradient or zero for each argument.
  std::shared_ptr<const Function> derivative(c10::ArrayRef<at::Tensor> douts,
                                             const std::vector<bool>& wanted) const;

 private:
  Module module_;
  Graph* graph_;
  vm::Executable executable_;
  mutable Cache<const Function> derivatives_{16};
};

}  // namespace anf::tape
