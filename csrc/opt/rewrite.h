// The rewrite driver, and the rules that it applies. Each group of rules has its own file.
#pragma once

#include "ops/builder.h"

namespace anf {

// Returns what should replace the call, or null. The builder stands at the call.
using Rewrite = Node* (*)(const Builder& builder, Node* call);

// One sweep over every call, operands first, and over the calls that the rules create. It also
// infers each primitive call's type afresh and folds constants. Returns whether anything changed.
bool rewrite(Graph* root, std::span<const Rewrite> rules);

// The node, if it calls this primitive and a rule may look inside it.
template <typename Name>
Node* match(Node* node, Name primitive) {
  return node->calls(primitive) && !node->pinned ? node : nullptr;
}

Node* inline_calls(const Builder& builder, Node* call);
Node* fold_branches(const Builder& builder, Node* call);
Node* remove_tuples(const Builder& builder, Node* call);
Node* remove_envs(const Builder& builder, Node* call);
Node* remove_zeros(const Builder& builder, Node* call);
Node* simplify_algebra(const Builder& builder, Node* call);
// Only for code that won't be differentiated again.
Node* erase_gradient_marks(const Builder& builder, Node* call);
Node* fill_by_mask(const Builder& builder, Node* call);
Node* write_parts_in_place(const Builder& builder, Node* call);
Node* add_parts_in_place(const Builder& builder, Node* call);
Node* split_reductions(const Builder& builder, Node* call);

}  // namespace anf
