// index_put(x, (mask,), v), for a mask of x's sizes and one number v  =>  masked_fill(x, mask, v)
// That is `x[mask] = v`. As an element-wise call it fuses, and lists no indices.
#include "ops/expr.h"
#include "opt/rewrite.h"

namespace anf {

Node* fill_by_mask(const Builder& builder, Node* call) {
  if (!call->calls("index_put") || !call->operand(1)->calls(Op::Tuple) ||
      call->operand(1)->operands().size() != 1 || call->operand(3)->value != Value(false)) {
    return nullptr;
  }
  const Expr x(builder, call->operand(0));
  const Expr mask(builder, call->operand(1)->operand(0));
  const Expr value(builder, call->operand(2));
  const TensorType* whole = x.type().tensor();
  const TensorType* chosen = mask.type().tensor();
  const TensorType* one = value.type().tensor();
  if (!whole || !chosen || !one || !whole->has_sizes() || !whole->is_contiguous() ||
      !is_float_or_double(whole->dtype) || chosen->dtype != DType::Bool ||
      chosen->sizes != whole->sizes || !chosen->is_contiguous() || one->rank() != 0 ||
      one->dtype != whole->dtype || chosen->device != whole->device ||
      one->device != whole->device) {
    return nullptr;
  }
  return x.call("masked_fill.Tensor", {mask, value}).node();
}

}  // namespace anf
