// Which values share memory.
#pragma once

#include "ir/graph.h"

namespace anf {

// The tensor whose memory this one shares, one step up, or null. A piece of a split gives the
// tensor that was split.
Node* aliased(const Node* node);

// The last node along aliased().
Node* memory_owner(Node* node);

// The call of an ATen view operator that gives this tensor, alone or as one of several, or null.
const Node* view_call(const Node* node);

// Whether the program made this tensor require a gradient, as by requires_grad_().
bool is_made_leaf(const Node* node);

// The tensor whose gradient edge this one has: attach(x, history) has that of `history`.
Node* history_of(Node* node);

}  // namespace anf
