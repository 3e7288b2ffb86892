// The table of primitives: our own, and every operator that PyTorch's dispatcher knows.
#pragma once

#include "ir/graph.h"

namespace anf {

// The one primitive of a kind other than Aten and Number.
const Primitive* primitive(Op op);

// By name: "getitem", "num.add", "tanh", "mul.Tensor" or just "mul", "mylib::op".
const Primitive* find_primitive(std::string_view name);  // Or null.
const Primitive* primitive(std::string_view name);       // Or throws.

// For an operator that writes, one with the same arguments that doesn't. Its results are the
// fresh results of the original, then the new value of each written argument.
const Primitive* functional_form(const Primitive& writer);

// Whether a zero among its operands makes a primitive's result zero.
inline bool absorbs_zero(const Primitive& primitive) {
  return primitive.op == Op::Aten || primitive.op == Op::Number || primitive.op == Op::Size ||
         primitive.op == Op::Callback || primitive.op == Op::Fail ||
         primitive.op == Op::ListStack || primitive.op == Op::ListUnbind;
}

}  // namespace anf
