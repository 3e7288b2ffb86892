// Identities of ATen operators. Each keeps the result's bits and layout, and its gradients.
#include <algorithm>

#include "ops/aliasing.h"
#include "ops/control.h"
#include "ops/expr.h"
#include "ops/infer.h"
#include "ops/shapes.h"
#include "opt/rewrite.h"

namespace anf {
namespace {

bool same_layout(const Node* a, const Node* b) {
  return a->type.tensor() && b->type.tensor() && a->type.tensor()->same_layout(*b->type.tensor());
}

bool is_any(const Node* call, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, call->primitive()->name) != names.end();
}

// A view that shows all of its operand, or of that view's operand, as it is  =>  that tensor
Node* identity_view(const Builder&, const Node* call) {
  const bool is_exact = call->calls(Family::Rearrange);
  const bool is_reshape = call->calls(Family::Reshape);
  if (!is_exact && !is_reshape && !is_any(call, {"expand", "slice.Tensor"})) return nullptr;
  Node* source = call->operand(0);
  if (call->calls("alias")) return source;
  // Two dimensions of a broadcast tensor can have the same size and stride, and yet be swapped:
  // the values would agree, but their gradients would not.
  const auto is_same = [&](const Node* other) {
    return same_layout(call, other) && (!is_exact || other->type.tensor()->is_dense());
  };
  if (is_same(source)) return source;
  if (!(is_exact || is_reshape) || !match(source, call->primitive()->traits.family)) return nullptr;
  return is_same(source->operand(0)) ? source->operand(0) : nullptr;
}

// clone(x), x * 1, x / 1, x ** 1, and casts and sums that change nothing  =>  x
// -(-x)  =>  x
Node* identity_copy(const Builder& builder, const Node* call) {
  Node* source = call->operand(0);
  if (call->calls("neg") && match(source, "neg"))
    source = source->operand(0);
  else if (is_any(call,
                  {"mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar", "pow.Tensor_Scalar"})) {
    // Complex arithmetic turns an infinite part into NaN.
    if (!Expr(builder, call->operand(1)).equals(1) || Expr(builder, source).is_complex())
      return nullptr;
  } else if (!is_any(call, {"clone", "_to_copy", "sum_to_size"})) {
    return nullptr;
  }
  // The user may have made this copy so as to overwrite the original before backward.
  const Node* owner = memory_owner(source);
  const bool is_private = !owner->is_parameter() && !owner->pinned && !is_opaque(owner);
  return same_layout(call, source) && is_private ? source : nullptr;
}

// a * b  =>  logical_and(a, b), for Bools, which then fuses
Node* product_of_masks(const Builder& builder, const Node* call) {
  const auto is_mask = [](const Node* x) {
    return x->type.tensor() && x->type.tensor()->dtype == DType::Bool;
  };
  if (!call->calls("mul.Tensor") || !std::ranges::all_of(call->operands(), is_mask)) return nullptr;
  return builder.call("logical_and", {call->operand(0), call->operand(1)});
}

// zeros_like(x), x.new_ones(sizes) and so on  =>  full(sizes, value), which doesn't keep x alive
Node* constant_fill(const Builder& builder, const Node* call) {
  const TensorType* type = call->type.tensor();
  if (!type || !type->is_contiguous() || call->type.maybe_zero() || !call->calls(Family::Fill) ||
      !has_valid_sizes(*call->primitive(), types_of(call->operands())))
    return nullptr;
  Node* value = nullptr;
  if (is_any(call, {"zeros", "zeros_like", "new_zeros"})) value = builder.constant(0);
  if (is_any(call, {"ones", "ones_like", "new_ones"})) value = builder.constant(1);
  if (call->calls("scalar_tensor")) value = call->operand(0);
  if (call->calls("full_like")) value = call->operand(1);
  if (call->calls("new_full")) value = call->operand(2);
  if (!value) return nullptr;
  return builder.call("full", {builder.constant(type->sizes), value, builder.constant(type->dtype),
                               builder.constant(None{}), builder.constant(type->device)});
}

// new_zeros(f(g, x), sizes, dtype, ...)  =>  new_zeros(g, sizes, dtype, ...), if only g may be
// absent. Such zeros ask only whether a gradient is there. Were f kept, it would read x just where
// g may be absent, and forward has saved only what backward reads where g is present.
Node* zeros_of_presence(const Builder& builder, const Node* call) {
  const auto is_given = [&](const char* name) {
    return !call->operand(call->primitive()->position(name))->type.is(Kind::None);
  };
  if (!call->calls("new_zeros") || !is_given("dtype") || !is_given("device")) return nullptr;
  const auto zeros_with = [&](Node* gradient) {
    Nodes operands(call->operands().begin(), call->operands().end());
    operands[0] = gradient;
    return builder.call("new_zeros", operands);
  };
  const Node* source = call->operand(0);
  if (!source->type.maybe_zero()) return nullptr;
  if (source->calls(Op::Accumulate)) {
    return builder.call(Op::Materialize,
                        {zeros_with(source->operand(0)), zeros_with(source->operand(1))});
  }
  if (!source->calls(Op::Aten)) return nullptr;
  Nodes gradients(source->operands().begin(), source->operands().end());
  std::erase_if(gradients, [](const Node* operand) { return !operand->type.maybe_zero(); });
  return gradients.size() == 1 && gradients[0]->type.tensor() ? zeros_with(gradients[0]) : nullptr;
}

}  // namespace

Node* simplify_algebra(const Builder& builder, Node* call) {
  if (!call->calls(Op::Aten) || call->operands().empty()) return nullptr;
  for (const auto rule :
       {identity_view, identity_copy, product_of_masks, constant_fill, zeros_of_presence}) {
    if (Node* replacement = rule(builder, call)) return replacement;
  }
  return nullptr;
}

}  // namespace anf
