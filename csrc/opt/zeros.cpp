// accumulate(x, zero)   =>  x
// accumulate(x, y)      =>  add(x, y), if both are sure to be there
// materialize(x, dense) =>  x or dense, if it is known whether x is there
// after(x, token)       =>  x
// accumulate(a, list_add(zero, i, x))  =>  list_add(a, i, x)
// list_add(a, i, zero)  =>  a
//
// A call that a zero absorbs is folded by the driver, since its type is a constant.
#include <algorithm>

#include "opt/rewrite.h"

namespace anf {

Node* remove_zeros(const Builder& builder, Node* call) {
  const auto is_zero = [](const Node* node) { return node->type.is(Kind::Zero); };
  if (call->calls(Op::ListAdd) && std::ranges::all_of(call->operands().subspan(2), is_zero)) {
    return call->operand(0);
  }
  if (!call->calls(Op::Accumulate) && !call->calls(Op::Materialize) && !call->calls(Op::After)) {
    return nullptr;
  }
  Node* a = call->operand(0);
  Node* b = call->operand(1);
  if (call->calls(Op::After)) return b->is_constant() ? a : nullptr;
  if (a->type.is(Kind::Zero)) return b;
  if (call->calls(Op::Materialize))
    return a->type.maybe_zero() || a->type.is(Kind::Never) ? nullptr : a;
  if (b->type.is(Kind::Zero)) return a;
  if (a->calls(Op::ListAdd) && is_zero(a->operand(0))) std::swap(a, b);
  if (b->calls(Op::ListAdd) && is_zero(b->operand(0))) {
    Nodes operands(b->operands().begin(), b->operands().end());
    operands[0] = a;
    return builder.call(Op::ListAdd, std::move(operands));
  }
  const auto is_there = [](const Type& type) { return type.tensor() && !type.maybe_zero(); };
  return is_there(a->type) && is_there(b->type) ? builder.call("add.Tensor", {a, b}) : nullptr;
}

}  // namespace anf
