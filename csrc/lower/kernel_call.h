// Turns calls into kernels on raw memory.
#pragma once

#include "kernels/region.h"
#include "lower/locations.h"
#include "runtime/bytecode.h"

namespace anf::vm {

// The iteration space and arithmetic of a call that can join a region.
struct Space {
  Shape shape;
  std::optional<kernels::Element> compute;  // Either will do for a call on Bools alone.
  bool is_elementwise;                      // Its result has one element for each iteration.
  Device device;
};

std::optional<Space> region_space(const Node* call);

// A matrix product, function of rows, extreme or attention that has a kernel for these operands.
bool has_library_kernel(const Node* call);

// Whether a call is a sum whose operand on this side is a matrix product that could do the adding.
bool can_add_in_product(const Node* sum, size_t side);

// A small cat, stack or gradient of a slice, of known layouts.
bool is_concat(const Node* call);

// Whether its type or an operand's has any.
bool has_symbols(const Node* call);

struct KernelCall {
  struct Input {
    Node* node = nullptr;        // A tensor, a number, or null for an absent one.
    bool can_overwrite = false;  // By an output with the same layout.
    bool is_presence = false;    // The kernel is told only whether it is there.
  };

  struct Output {
    const Node* node = nullptr;        // Null if nothing reads it.
    const TensorType* type = nullptr;  // Null if the kernel skips it.
    bool can_overwrite = false;
  };

  Recipe recipe;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::optional<Presences> presences;  // If it can run with absent gradients.
};

// One kernel for `members`, which are in schedule order. It stores those in `outputs`.
KernelCall region_call(NodeSpan members, const Nodes& outputs, kernels::Element compute,
                       const Locations& locations);

// `outputs` has the call itself, the reads of those results that are needed, or a sum that a matrix
// product is a term of.
KernelCall library_call(const Node* call, const Nodes& outputs);

KernelCall concat_call(const Node* call);

// These describe calls that have no kernel of their own on the CPU, but that row blocks can take:
// the larger concatenations and sums into a part, and gathers and scatter-adds of rows. A device
// has kernels for those last two.
std::optional<KernelCall> parts_call(const Node* call);
std::optional<KernelCall> indexed_call(const Node* call);

}  // namespace anf::vm
