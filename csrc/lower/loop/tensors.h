// The operators that a loop's machine code can hold.
#pragma once

#include "lower/loop/values.h"

namespace anf::vm::loop {

// Each says whether the call is of its kind, and has then given it a value.
bool emit_elementwise(Values& values, const Node* call);  // Reductions too.
bool emit_product(Values& values, const Manager& manager, const Node* call);
bool emit_matrices(Values& values, const Node* call);
bool emit_view(Values& values, const Node* call);  // Pads and cats too.
bool emit_convolution(Values& values, const Node* call);
bool emit_copies(Values& values, const Node* call);
bool emit_indexing(Values& values, const Node* call);
bool emit_gathers(Values& values, const Node* call);
bool emit_integers(Values& values, const Node* call);
bool emit_scans(Values& values, const Node* call);
bool emit_rows(Values& values, const Node* call);
bool emit_update(Values& values, const Node* call);

// For a scatter, an index_put or an index_add, given its operands after the first: the values that
// it writes, and the code that writes them to `whole` unless they are absent.
Array scattered_values(Values& values, std::string_view name, NodeSpan options, DType dtype);
void emit_scatter(Values& values, const Primitive& scatter, NodeSpan options, const Array& source,
                  const Array& whole);

// Whether its nests may have sizes that none of its tensors has, such as a padded one.
bool has_sizes_of_its_own(const Node* call);

// The nest that a call would join, if it is element-wise or a reduction.
struct NestPlace {
  Shape shape;
  bool reduces = false;
};
std::optional<NestPlace> place_in_nest(const Node* call);

// The operand in whose memory a call would like to compute its result, or null.
const Node* updated_operand(const Node* call);

// The node's elements, in memory that `user` may overwrite.
Array writable(Values& values, const Node* node, const Node* user);
// Makes the memory of an absent gradient hold zeros, so that it can be added to.
void fill_if_absent(Frame& frame, const Array& sum);

}  // namespace anf::vm::loop
