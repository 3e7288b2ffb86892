// logsumexp(x) and the Euclidean norm  =>  their formulas, whose steps fuse with their neighbours
// mse_loss, cdist, trace and log_sigmoid  =>  their formulas too
// mean(x), over symbolic sizes    =>  sum(x) / count
#include <algorithm>
#include <limits>

#include "ops/expr.h"
#include "ops/infer.h"
#include "ops/shapes.h"
#include "opt/rewrite.h"

namespace anf {
namespace {

// The dimensions, if they are known and the call is one that kernels on the CPU would take.
std::optional<Ints> fusible_dims(const Node* call) {
  const TensorType* self = call->operand(0)->type.tensor();
  const TensorType* result = call->type.tensor();
  if (!self || !result || !self->device.is_cpu() || !self->has_sizes() || self->numel() == 0 ||
      self->rank() == 0 || !is_float_or_double(self->dtype) || result->dtype != self->dtype ||
      !result->is_contiguous()) {
    return std::nullopt;
  }
  const Type& list = call->operand(call->primitive()->position("dim"))->type;
  const bool is_known = call->operand(call->primitive()->position("keepdim"))->type.constant();
  Ints dims;
  if (is_known && list.is(Kind::None)) {
    for (int64_t d = 0; d < self->rank(); ++d) dims.push_back(d);
    return dims;
  }
  if (!is_known || !list.constant() || list.elements().empty()) return std::nullopt;
  for (const Type& dim : list.elements()) dims.push_back(dim.integer().value());
  return dims;
}

// A region scales its sum by a constant, so one that isn't takes a call of its own.
Node* mean_as_sum(const Builder& builder, const Node* call) {
  const auto is_summed = summed_dims(*call->primitive(), types_of(call->operands()));
  if (!is_summed) return nullptr;
  const Expr x(builder, call->operand(0));
  Ints dims;
  Size count = 1;
  for (int64_t d = 0; d < x.rank(); ++d) {
    if (!(*is_summed)[d]) continue;
    dims.push_back(d);
    count = count * x.tensor().sizes[d];
  }
  if (!count.is_symbolic() || !is_float_or_double(x.dtype()) || !call->type.tensor())
    return nullptr;
  return (sum(x, dims, call->type.tensor()->rank() == x.rank()) / count).node();
}

Node* squared_error(const Builder& builder, const Node* call) {
  const Expr x(builder, call->operand(0));
  const Expr y(builder, call->operand(1));
  const auto reduction = call->operand(2)->type.integer();
  if (!x.type().tensor() || !y.type().tensor() || !x.tensor().device.is_cpu() || !reduction ||
      !is_float_or_double(x.dtype()) || y.dtype() != x.dtype() || *reduction == 0) {
    return nullptr;
  }
  const Expr gap = x - y;
  return (gap * gap).call(*reduction == 1 ? "mean" : "sum").node();
}

bool is_real_on_cpu(const Node* node) {
  const TensorType* type = node->type.tensor();
  return type && type->device.is_cpu() && type->has_sizes() && is_float_or_double(type->dtype);
}

// The differences fuse with their sum, so they are never stored.
Node* distances(const Builder& builder, const Node* call) {
  const Expr a(builder, call->operand(0));
  const Expr b(builder, call->operand(1));
  if (!is_real_on_cpu(a.node()) || !is_real_on_cpu(b.node()) || a.dtype() != b.dtype() ||
      !is_real_on_cpu(call) || !Expr(builder, call->operand(2)).equals(2) ||
      !a.tensor().is_static() || !b.tensor().is_static() ||
      a.tensor().sizes.back() != b.tensor().sizes.back()) {
    return nullptr;
  }
  const Expr rows = a.call("unsqueeze", {-2});
  const Expr gap = rows - b.call("unsqueeze", {-3});
  return sum(gap * gap, {gap.rank() - 1}).call("sqrt").node();
}

// Its second result is what its gradient would have used.
Node* log_sigmoid(const Builder& builder, const Node* call) {
  if (!is_real_on_cpu(call->operand(0)) || !call->operand(0)->type.tensor()->is_contiguous())
    return nullptr;
  const Expr x(builder, call->operand(0));
  const Expr small = (-x.call("abs")).call("exp");
  return Operand(List{x.call("clamp_max", {0}) - small.call("log1p"), small}).in(builder).node();
}

}  // namespace

Node* split_reductions(const Builder& builder, Node* call) {
  if (call->calls(Family::Mean)) return mean_as_sum(builder, call);
  if (call->calls("mse_loss")) return squared_error(builder, call);
  if (call->calls("_cdist_forward")) return distances(builder, call);
  if (call->calls("log_sigmoid_forward")) return log_sigmoid(builder, call);
  if (call->calls("trace") && is_real_on_cpu(call->operand(0)))
    return Expr(builder, call->operand(0)).call("diagonal").call("sum").node();
  const bool is_norm =
      call->calls("linalg_vector_norm") && Expr(builder, call->operand(1)).equals(2);
  const auto dims = is_norm || call->calls("logsumexp") ? fusible_dims(call) : std::nullopt;
  if (!dims) return nullptr;
  const Expr x(builder, call->operand(0));
  const Shape& sizes = call->type.tensor()->sizes;
  // The largest of nothing is an error, where logsumexp gives -inf.
  const auto may_be_empty = [&](int64_t d) { return !x.size(d).type().size().is_at_least(1); };
  if (!is_norm && std::ranges::any_of(*dims, may_be_empty)) return nullptr;
  if (is_norm) return reshape(sum(x * x, *dims, true).call("sqrt"), sizes).node();
  const Expr largest = x.call("amax", {*dims, true});
  const Expr is_infinite = eq(largest.call("abs"), std::numeric_limits<double>::infinity());
  const Expr shift = largest.call("masked_fill.Scalar", {is_infinite, 0});
  return reshape(sum((x - shift).call("exp"), *dims, true).call("log") + shift, sizes).node();
}

}  // namespace anf
