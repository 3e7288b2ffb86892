// How a plan keeps to `loop_memory`.
//
// Few calls come near it, so at first a function's loops save every trip, and the VM counts what
// they save. If that is too much the call is abandoned, and the function is planned again with its
// loops in stretches (transforms/k/stretches.h).
#pragma once

#include "runtime/list_budget.h"
#include "transforms/k/stretches.h"

namespace anf {

struct LoopMemory {
  int64_t bytes = vm::ListBudget::kUnlimited;
  bool was_exceeded = false;
};

// At most one of the two is in force.
struct LoopPolicy {
  // `graph` has been functionalised. `has_gradient` says whether any of its arguments needs one.
  LoopPolicy(Graph* graph, const LoopMemory& memory, bool has_gradient);

  std::optional<Stretches> stretches;
  int64_t list_budget = vm::ListBudget::kUnlimited;
  std::vector<Device> generators;  // The devices on which an abandoned call may have drawn.
};

}  // namespace anf
