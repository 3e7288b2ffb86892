// The tangent of one primitive's result.
//
// A bprop is linear in `dout`, so its own bprop with respect to `dout` maps the inputs' tangents to
// the result's. That gives almost every operator its rule. The exceptions are those that are linear
// themselves, and the few whose forward mode in PyTorch is not the transpose of its reverse mode.
#pragma once

#include "ops/builder.h"

namespace anf {

// Whether it is known to be zero, as a tuple of zeros is too.
bool is_absent(const Node* tangent);

// `tangents` has one for each operand. Throws Unsupported where no rule of ours covers the call.
Node* tangent_of(const Builder& builder, Node* call, NodeSpan tangents);

}  // namespace anf
