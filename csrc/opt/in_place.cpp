// accumulate(a, select_backward(d, sizes, dim, i))  =>  add_at(a, d, sizes, dim, i, none, none)
// and the same for slices. The gradient of a part then costs what the part does.
#include "ops/expr.h"
#include "opt/rewrite.h"

namespace anf {
namespace {

bool is_plain_sum(const Builder& builder, const Node* call) {
  if (call->calls(Op::Accumulate)) return true;
  if (!call->calls("add.Tensor") || !Expr(builder, call->operand(2)).equals(1)) return false;
  // Unlike accumulate, `add` may broadcast, promote, or be absorbed by a zero.
  const TensorType* sum = call->type.tensor();
  const auto is_like_sum = [&](const Node* term) {
    const TensorType* type = term->type.tensor();
    return type && type->sizes == sum->sizes && type->dtype == sum->dtype;
  };
  return sum && sum->has_sizes() && !call->type.maybe_zero() && is_like_sum(call->operand(0)) &&
         is_like_sum(call->operand(1));
}

}  // namespace

Node* add_parts_in_place(const Builder& builder, Node* call) {
  if (!is_plain_sum(builder, call)) return nullptr;
  for (const size_t side : {1, 0}) {
    const Node* part = call->operand(side);
    if (!part->calls("select_backward") && !part->calls("slice_backward")) continue;
    Nodes operands = {call->operand(1 - side)};
    operands.insert(operands.end(), part->operands().begin(), part->operands().end());
    operands.resize(7, builder.constant(None{}));
    const Type sum = call->type.sensitivity();
    return builder.call(Op::AddAt, operands, call->type.maybe_zero() ? sum : sum.not_zero());
  }
  return nullptr;
}

}  // namespace anf
