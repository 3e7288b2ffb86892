// A function compiled for one signature: its forward program, and how autograd is wired after it.
#pragma once

#include "pipeline/loop_memory.h"
#include "pipeline/segment.h"
#include "transforms/taylor/taylor.h"

namespace anf {

struct Signature {
  std::vector<Type> types;
  std::vector<bool> requires_grad;
  std::vector<Placement> placements;
  vm::Tier tier = vm::Tier::Fused;
  // Whoever runs such a plan must be ready for its `exit`. See transforms/taylor/taylor.h.
  bool allows_taylor_mode = false;
  bool is_backward = false;  // Then nothing asks for the gradient of one result for another.
  LoopMemory loop_memory;
};

// A call works on a list of slots: the arguments, what the steps make, and what forward returns.
struct Plan {
  Plan(Graph* source, const Signature& signature, std::shared_ptr<Host> host);

  // The tensor in `slot` is a view of the one in `owner`, so they must share a version counter.
  struct Alias {
    size_t slot;
    size_t owner;
  };

  // An argument that forward writes in place, with the slots that show its final value.
  struct Borrowed {
    size_t position;
    std::vector<size_t> slots;
  };

  struct Step {
    AutogradStep::Sort sort;
    std::vector<size_t> inputs;
    std::vector<size_t> outputs;
    size_t segment = 0;
    const Primitive* view = nullptr;  // Or getitem, for one of a list of views.
    bool is_differentiable = false;
    bool bumps_version = true;
    std::optional<size_t> entry;  // Of a write whose value is in `new_values`, and has no slot.
    // Of a segment: outputs that get a history only if the bool in another slot is true.
    std::vector<std::pair<size_t, size_t>> flags;
  };

  Module module;  // Read-only from here on.
  Graph* graph = nullptr;
  vm::Tier tier;
  std::vector<Symbol> symbols;
  vm::Bytecode forward;
  int64_t list_budget = vm::ListBudget::kUnlimited;  // For forward. See loop_memory.h.
  std::vector<Device> generators;
  std::vector<Segment> segments;
  std::vector<std::vector<size_t>> saved;  // Slots, for each segment.
  std::vector<Alias> aliases;
  std::vector<Borrowed> borrowed;
  // The slot of a list of values that are only copied to arguments. Making a tensor for each of an
  // optimiser's would cost more than computing them does.
  size_t new_values = 0;
  // Slots that may alias an argument or a residual, as the path taken decides. Each call checks.
  std::vector<size_t> opaque;
  std::vector<Step> steps;
  std::vector<size_t> results;
  // Nothing for an argument or a view, where PyTorch decides.
  std::vector<std::optional<bool>> results_require_grad;
  size_t slots = 0;
  // Every gradient comes from a rule.
  bool is_covered = true;
  std::vector<taylor::Choice> modes;  // Of its nested gradients.
  bool uses_taylor_mode = false;
  bool wants_exact_sizes = false;  // Taylor mode needs them.
};

// Lowers a copy of the graph, which stays as it is.
vm::Bytecode compile_bytecode(Graph* graph, vm::Tier tier);

}  // namespace anf
