#include "kernels/ir/steps.h"

#include "kernels/ir/elementary.h"

namespace anf::kernels::ir {
namespace {

std::vector<bool> needed_steps(std::span<const Step> steps, std::span<const int> wanted) {
  std::vector<bool> is_needed(steps.size());
  for (const int step : wanted) is_needed[step] = true;
  for (size_t i = steps.size(); i-- > 0;) {
    for (int k = 0; is_needed[i] && k < arity_of(steps[i].math); ++k)
      is_needed[steps[i].operands[k]] = true;
  }
  return is_needed;
}

}  // namespace

Values compute_steps(Builder& builder, std::span<const Step> steps, std::span<const int> wanted,
                     Type type, const std::function<Value(int)>& read) {
  Values values(steps.size());
  const auto value_of = [&](const Step& step) {
    if (step.math == Math::Constant) return builder.constant(type, step.constant);
    if (step.math == Math::Load) {
      const Value value = read(step.operands[0]);
      return value.type().scalar == Scalar::Bool ? value : convert(value, type.scalar);
    }
    Values operands;
    for (int k = 0; k < arity_of(step.math); ++k) {
      const bool is_mask = step.math == Math::Where && k == 0;
      operands.push_back(convert(values[step.operands[k]], is_mask ? Scalar::Bool : type.scalar));
    }
    if (step.math == Math::Pow && steps[step.operands[1]].math == Math::Constant) {
      if (auto product = power(operands[0], steps[step.operands[1]].constant)) return *product;
    }
    return compute(step.math, operands);
  };
  const std::vector<bool> is_needed = needed_steps(steps, wanted);
  for (size_t i = 0; i < steps.size(); ++i) {
    if (is_needed[i]) values[i] = value_of(steps[i]);
  }
  return values;
}

}  // namespace anf::kernels::ir
