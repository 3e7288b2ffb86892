// Each step's values: special ones against ATen, and the error of our own functions in ulp.
#include <functional>

#include "kernels_cases.h"

namespace anf::kernels::testing {
namespace {

using KernelMath = KernelTest;

at::Tensor apply(Math math, Element element, std::vector<at::Tensor> operands) {
  const int64_t count = operands[0].numel();
  const auto arity = static_cast<int>(operands.size());
  Region region{element, {count}};
  for (int i = 0; i < arity; ++i) {
    region.inputs.push_back({element, operands[i].strides().vec()});
    region.steps.push_back({Math::Load, {i}});
  }
  region.steps.push_back({math, {0, 1, 2}});
  region.outputs.push_back({arity, {element, {1}}});
  operands.push_back(operands[0].new_empty({count}));
  run(*cpu::prepare(region), operands);
  return operands.back();
}

TEST_F(KernelMath, UnaryStepsMatchATenOnSpecialValues) {
  for (const Element element : {Element::F32, Element::F64}) {
    const at::Tensor x = special_values(element);
    for (const auto& [math, expected] : unary_steps(x)) {
      SCOPED_TRACE(static_cast<int>(math));
      const at::Tensor actual = apply(math, element, {x});
      expect_same_values(actual, expected, element);
      EXPECT_TRUE(
          actual.signbit().eq(expected.signbit()).logical_or(actual.isnan()).all().item<bool>());
    }
  }
}

TEST_F(KernelMath, BinaryStepsMatchATenOnSpecialValues) {
  for (const Element element : {Element::F32, Element::F64}) {
    const at::Tensor values = special_values(element);
    const at::Tensor a = values.repeat(values.numel());
    const at::Tensor b = values.repeat_interleave(values.numel());
    for (const auto& [math, expected] : binary_steps(a, b)) {
      SCOPED_TRACE(static_cast<int>(math));
      expect_same_values(apply(math, element, {a, b}), expected, element);
    }
  }
}

TEST_F(KernelMath, BitsDoNotDependOnPositionOrNeighbours) {
  Random random(0);
  for (const Element element : {Element::F32, Element::F64}) {
    const at::Tensor x = random.tensor({200}, element).mul(150);
    x.slice(0, 0, 100, 9).fill_(1e10);
    for (auto math = static_cast<int>(Math::Neg); math < static_cast<int>(Math::Add); ++math) {
      const at::Tensor all = apply(static_cast<Math>(math), element, {x});
      for (int64_t i = 0; i < x.numel(); i += 7) {
        const at::Tensor alone = apply(static_cast<Math>(math), element, {x.narrow(0, i, 1)});
        ASSERT_TRUE(is_close(alone, all.narrow(0, i, 1), 0.0)) << math;
      }
    }
  }
}

// Sizes from the smallest denormal up to `limit`, evenly in the exponent and evenly in the value.
template <class T>
double worst_ulp(Math math, const std::function<long double(long double)>& exact, double limit) {
  Random random(0);
  const Element element = sizeof(T) == 4 ? Element::F32 : Element::F64;
  const double lowest = std::log2(std::numeric_limits<T>::denorm_min());
  std::vector<double> values(60'000);
  for (double& value : values) {
    const double u = random.uniform();
    value = random.pick({std::exp2(lowest + u * (std::log2(limit) - lowest)), u * limit, u * 2});
    if (math != Math::Log && (math != Math::Log1p || value < 1)) value *= random.pick({1, -1});
  }
  const at::Tensor x = tensor_of(values, element);
  const at::Tensor y = apply(math, element, {x});
  const T* inputs = x.data_ptr<T>();
  const T* results = y.data_ptr<T>();
  double worst = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const long double expected = exact(inputs[i]);
    const T size = std::abs(static_cast<T>(expected));
    const T ulp = std::nextafter(size, std::numeric_limits<T>::infinity()) - size;
    const auto error = static_cast<double>(std::abs(results[i] - expected) / ulp);
    worst = std::isnan(error) ? kInfinity : std::max(worst, error);
  }
  return worst;
}

template <class T>
void expect_small_errors(double largest_exponent) {
  using X = long double;
  EXPECT_LE(worst_ulp<T>(Math::Exp, [](X x) { return std::exp(x); }, largest_exponent), 1.5);
  EXPECT_LE(worst_ulp<T>(Math::Sigmoid, [](X x) { return 1 / (1 + std::exp(-x)); }, 87), 3);
  EXPECT_LE(worst_ulp<T>(Math::Tanh, [](X x) { return std::tanh(x); }, 25), 3);
  EXPECT_LE(worst_ulp<T>(Math::Erf, [](X x) { return std::erf(x); }, 6), 2);
  EXPECT_LE(worst_ulp<T>(Math::Log, [](X x) { return std::log(x); }, 3e38), 2);
  EXPECT_LE(worst_ulp<T>(Math::Log1p, [](X x) { return std::log1p(x); }, 3e38), 2);
  for (const double limit : {10.0, 2e4, 2e9}) {
    EXPECT_LE(worst_ulp<T>(Math::Sin, [](X x) { return std::sin(x); }, limit), 2);
    EXPECT_LE(worst_ulp<T>(Math::Cos, [](X x) { return std::cos(x); }, limit), 2);
  }
}

TEST_F(KernelMath, FloatFunctionsAreWithinAFewUlp) { expect_small_errors<float>(88.7); }

TEST_F(KernelMath, DoubleFunctionsAreWithinAFewUlp) { expect_small_errors<double>(709.7); }

}  // namespace
}  // namespace anf::kernels::testing
