// logsumexp(x) and the Euclidean norm  =>  their formulas, whose steps fuse with their neighbours
#include <limits>

#include "ops/expr.h"
#include "opt/rewrite.h"

namespace anf {
namespace {

// The dimensions, if they are listed and the call is one that kernels on the CPU would take.
std::optional<Shape> fusible_dims(const Node* call) {
  const TensorType* self = call->operand(0)->type.tensor();
  const TensorType* result = call->type.tensor();
  if (!self || !result || !self->device.is_cpu() || self->numel() <= 0 || self->rank() == 0 ||
      !is_float_or_double(self->dtype) || result->dtype != self->dtype ||
      !result->is_contiguous()) {
    return std::nullopt;
  }
  const Type& list = call->operand(call->primitive()->position("dim"))->type;
  const bool is_known = call->operand(call->primitive()->position("keepdim"))->type.constant();
  if (!is_known || !list.constant() || list.elements().empty()) return std::nullopt;
  Shape dims;
  for (const Type& dim : list.elements()) dims.push_back(dim.integer().value());
  return dims;
}

}  // namespace

Node* split_reductions(const Builder& builder, Node* call) {
  const bool is_norm =
      call->calls("linalg_vector_norm") && Expr(builder, call->operand(1)).equals(2);
  const auto dims = is_norm || call->calls("logsumexp") ? fusible_dims(call) : std::nullopt;
  if (!dims) return nullptr;
  const Expr x(builder, call->operand(0));
  const Shape& sizes = call->type.tensor()->sizes;
  if (is_norm) return reshape(sum(x * x, *dims, true).call("sqrt"), sizes).node();
  const Expr largest = x.call("amax", {*dims, true});
  const Expr is_infinite = eq(largest.call("abs"), std::numeric_limits<double>::infinity());
  const Expr shift = largest.call("masked_fill.Scalar", {is_infinite, 0});
  return reshape(sum((x - shift).call("exp"), *dims, true).call("log") + shift, sizes).node();
}

}  // namespace anf
