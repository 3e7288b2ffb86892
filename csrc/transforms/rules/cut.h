// For an operator with no rule: backward calls out of the VM, or raises if the gradient is needed.
// Each function gives one gradient for each input.
#pragma once

#include "ops/builder.h"
#include "ops/host.h"

namespace anf {

// BpropCut: backward leaves the VM, and calls the bprop of an opaque function.
Nodes bprop_cut(const Builder& builder, const Callback& function, NodeSpan inputs, Node* out,
                Node* dout, const std::vector<bool>& needs);

// FakeBprop: the gradient raises `problem`, but only if something asks for it.
Nodes fake_bprop(const Builder& builder, const std::string& problem, NodeSpan inputs, Node* dout,
                 const std::vector<bool>& needs);

}  // namespace anf
