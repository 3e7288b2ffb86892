#include "transforms/rules/unbroadcast.h"

namespace anf {
namespace {

bool broadcasts_to(const Shape& from, const Shape& to) {
  if (from.size() > to.size()) return false;
  return std::equal(from.rbegin(), from.rend(), to.rbegin(), [](const Size& a, const Size& b) {
    return a == b || a == 1 || !a.constant() || !b.constant();
  });
}

Expr unbroadcast_tensor(Expr gradient, const Expr& input) {
  if (!gradient.is_tensor()) {
    // Nothing could infer it, so make sure of the type at run time.
    const Builder& builder = gradient.builder();
    const Expr summed = sum_to(gradient, input);
    const Expr plain = input.is_complex() ? summed : summed.call("real");
    return {builder,
            builder.call(primitive("_to_copy"), {plain.node(), builder.constant(input.dtype())},
                         input.type().sensitivity().not_zero())};
  }
  if (!broadcasts_to(input.tensor().sizes, gradient.tensor().sizes)) {
    throw NotCovered("it gives " + gradient.type().not_zero().str() + " as the gradient of " +
                     input.type().not_zero().str());
  }
  if (gradient.is_complex() && !input.is_complex()) {
    gradient = gradient.call("view_as_real").call("select.int", {-1, 0});
  }
  gradient = cast(sum_to(gradient, input), input.dtype());
  if (gradient.device() == input.device()) return gradient;
  return gradient.call("_to_copy", {None{}, None{}, input.device()});
}

}  // namespace

Expr unbroadcast_and_cast(const Expr& gradient, const Expr& input) {
  const Builder& builder = gradient.builder();
  if (gradient.is_zero() || gradient.is_none() || !input.type().can_have_gradient()) {
    return {builder, builder.zero()};
  }
  if (!input.type().is(Kind::Tuple)) return unbroadcast_tensor(gradient, input);
  List parts;
  for (size_t i = 0; i < input.length(); ++i)
    parts.emplace_back(unbroadcast_and_cast(gradient[i], input[i]));
  return Operand(parts).in(builder);
}

Nodes check_bprop(const Expr& gradients, const Expr& inputs, const std::string& rule) {
  const Origin& origin = gradients.builder().origin;
  if (!gradients.type().is(Kind::Tuple) || gradients.length() != inputs.length()) {
    throw Error("the rule " + rule + " must give " + std::to_string(inputs.length()) +
                    " gradients, but gives " + gradients.type().str(),
                origin);
  }
  Nodes results;
  for (size_t i = 0; i < inputs.length(); ++i) {
    try {
      if (gradients[i].type().is_number()) throw NotCovered("it gives a number as a gradient");
      results.push_back(unbroadcast_and_cast(gradients[i], inputs[i]).node());
    } catch (const NotCovered& problem) {
      throw Error("the rule " + rule + " is wrong: " + problem.reason, origin);
    }
  }
  return results;
}

}  // namespace anf
