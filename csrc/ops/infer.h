// The type of one primitive call, from the types of its operands.
#pragma once

#include "ops/control.h"

namespace anf {

std::vector<Type> types_of(NodeSpan nodes);

// A result with a known value is a constant type, so this is also constant folding.
Type infer(const Primitive& primitive, std::span<const Type> operands, const Type& declared,
           Host* host);

Type infer(const Node* call);

// The sensitivities of a tuple's elements, as a tuple that is always there.
Type gradient_types(const Type& tuple);

// Whether a call with this result can be replaced by its value.
inline bool is_foldable(const Primitive& primitive, const Type& result) {
  if (result.is(Kind::Zero) && primitive.op == Op::Aten) return true;  // It would be skipped.
  return result.value() && !primitive.has_effect && primitive.op != Op::After &&
         !is_control(primitive);
}

// The node's operands without its token.
NodeSpan arguments_of(const Node* call);

}  // namespace anf
