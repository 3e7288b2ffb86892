// The registry's rule for one operator, one set of argument types and one choice of gradients.
#pragma once

#include "autograd/tape/observed.h"

namespace anf::tape {

// It is built once, while the call is recorded, and so tells the tape what to keep.
class CallRule {
 public:
  CallRule(const Observed& call, std::shared_ptr<Host> host);

  // Takes the values that it reads, then a dout for each output. Gives a gradient for each input.
  Nodes emit(const Builder& builder, NodeSpan arguments) const;

  const int64_t id;  // No other rule ever has it.
  // Whether formulas give every gradient that PyTorch's node would.
  bool is_covered = false;
  // Positions among the call's leaves. Inputs and outputs are those that require a gradient.
  std::vector<size_t> reads;
  std::vector<size_t> inputs;
  std::vector<size_t> outputs;

 private:
  bool build(const Observed& call);

  Module module_;
  Graph* graph_;
  Nodes calls_;
};

}  // namespace anf::tape
