// A function with its inner gradients expanded, for torch.export to trace.
#pragma once

#include "pipeline/plan.h"

namespace anf {

// It holds only what PyTorch's exported programs can: operators, arithmetic on numbers, checks, and
// branches and loops over values of fixed types. Unlike a plan's forward, it keeps each `detach`.
struct Expanded {
  // Throws Unsupported, with the line of whatever else it would need.
  Expanded(Graph* source, const Signature& signature, std::shared_ptr<Host> host);

  Module module;
  Graph* graph;  // Gives the results, then the final value of each written argument.
  std::vector<WrittenInput> written;
};

}  // namespace anf
