// The type of one primitive call, from the types of its operands.
#pragma once

#include "ir/graph.h"

namespace anf {

std::vector<Type> types_of(NodeSpan nodes);

// A result with a known value is a constant type, so this is also constant folding.
Type infer(const Primitive& primitive, std::span<const Type> operands, const Type& declared,
           Host* host);

Type infer(const Node* call);

// The node's operands without its token.
NodeSpan arguments_of(const Node* call);

}  // namespace anf
