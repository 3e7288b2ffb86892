// Helpers for the rules that call ATen's own *_backward kernels, and for those kernels' rules.
#pragma once

#include <algorithm>

#include "transforms/rules/rule.h"

namespace anf::rules {

using NamedOperands = std::initializer_list<std::pair<std::string_view, Operand>>;

// Calls `name`. An argument that `given` lacks is the input of the same name in g's own call.
inline Expr call_like(const Bprop& g, std::string_view name, NamedOperands given) {
  const Builder& builder = g.out.builder();
  Nodes operands;
  for (const Argument& argument : primitive(name)->arguments) {
    const auto found = std::ranges::find_if(
        given, [&](const auto& operand) { return operand.first == argument.name; });
    operands.push_back(
        (found == given.end() ? g[argument.name] : found->second.in(builder)).node());
  }
  return {builder, builder.call(name, std::move(operands))};
}

// The formula that calls the operator's own kernel, as mse_loss calls mse_loss_backward.
inline Expr backward_kernel(Bprop& g) {
  return call_like(g, g.primitive.name + "_backward",
                   {{"grad_output", g.dout}, {"grad_out", g.dout}});
}

// A kernel that scales its incoming gradient element by element is its own transpose.
inline Expr same_kernel(Bprop& g) {
  return call_like(g, g.primitive.name, {{"grad_output", g.dout}, {"grad_out", g.dout}});
}

// The derivative of a step function. Eager gives zeros for it, not None.
inline Expr flat_in_self(Bprop& g) { return zeros_like(g["self"]); }

// Which of these gradients a kernel is to compute.
inline std::vector<bool> output_mask(const Bprop& g, const Rule::Names& inputs) {
  std::vector<bool> mask;
  for (std::string_view input : inputs) mask.push_back(g.needs(input));
  return mask;
}

// The leading results of a kernel. All of them are absent if its incoming gradient is.
inline std::vector<Expr> leading(const Expr& results, size_t count) {
  std::vector<Expr> parts;
  for (size_t i = 0; i < count; ++i) parts.push_back(results[i]);
  return parts;
}

// A divisor for a term that is masked out wherever the number is 0.
inline Expr nonzero_or_one(const Expr& number) {
  return call("num.where", {eq(number, 0), 1.0, number});
}

// The type that ATen's kernels compute in.
inline Expr widened(const Expr& x) {
  const bool is_narrow =
      x.is_tensor() && (x.dtype() == DType::Half || x.dtype() == DType::BFloat16);
  return is_narrow ? cast(x, DType::Float) : x;
}

// (x - mean) * rstd over some dimensions, with the derivatives that a norm's saved rstd lacks.
Expr standardized(const Expr& x, const std::vector<int64_t>& dims, const Expr& saved_rstd);

}  // namespace anf::rules
