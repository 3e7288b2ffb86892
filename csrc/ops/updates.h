// Calls that give a tensor with one part changed. The VM makes the change in the tensor's own
// memory if nothing else holds that, so they cost what the part does.
//
//   write_at(whole, how, operands..., steps...)
//   add_at(sum, sizes, how, operands..., steps...)
//
// The steps lead from the tensor to the part, with four operands each: `dim, start, end, step` for
// a slice, and `dim, index, none, none` for a select. `how` names the operator that gives the new
// part from the old one and `operands`. If it is none, the one operand has the part's sizes, and is
// written or added as it is. An absent `sum` stands for zeros of these `sizes`.
#pragma once

#include "ir/graph.h"

namespace anf {

inline constexpr size_t kStepOperands = 4;

// The position of `how` among the operands.
inline size_t position_of_how(Op op) { return op == Op::AddAt ? 2 : 1; }

// How an operator chooses the elements that it changes.
enum class Indexing : uint8_t {
  None,
  Subscripts,  // As x[indices] does.
  Slices,      // Along `dim`, with an index for each slice.
  Elements,    // Along `dim`, with an index for each element.
  Flat,        // By their places in row-major order.
};

struct ScatterTraits {
  Indexing indexing = Indexing::None;
  bool adds = false;  // Always. Others do if their argument `accumulate` is true.
};

// Of an operator that has an in-place twin. The table is in traits.cpp.
ScatterTraits scatter_traits(const Primitive& primitive);

// Whether it is a select_scatter or a slice_scatter.
bool replaces_part(const Node* call);

// Whether it is a select or a slice.
bool takes_part(const Node* call);

// Whether some view between this tensor and the owner of its memory leaves elements out.
bool is_part(const Node* tensor);

// The operands in whose memory a call, or a body that it runs, would like to change a part.
Nodes updated_by(const Node* call);

}  // namespace anf
