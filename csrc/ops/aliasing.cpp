#include "ops/aliasing.h"

namespace anf {

const Node* view_call(const Node* node) {
  const Node* call = node->calls(Op::GetItem) ? node->operand(0) : node;
  return call->primitive() && call->primitive()->is_view ? call : nullptr;
}

Node* aliased(const Node* node) {
  if (const Node* view = view_call(node)) return view->operand(0);
  if (node->calls(Op::Attach) || node->calls(Op::After) || node->calls(Op::Materialize)) {
    return node->operand(0);
  }
  if (!node->calls(Op::GetItem) || !node->operand(0)->calls(Op::WithRule)) return nullptr;
  const Node* values = node->operand(0)->operand(1);
  const auto index = node->operand(1)->type.integer();
  return index && values->calls(Op::Tuple) ? values->operand(*index) : nullptr;
}

Node* memory_owner(Node* node) {
  while (Node* parent = aliased(node)) node = parent;
  return node;
}

bool is_made_leaf(const Node* node) {
  return node->calls("alias") && node->primitive()->label == "leaf";
}

Node* history_of(Node* node) {
  while (node->calls(Op::Attach)) node = node->operand(1);
  return node;
}

}  // namespace anf
