// Each step's values: special ones against ATen, and the error of our own functions in ulp.
#include <functional>

#include "kernels_support.h"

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

at::Tensor special_values(Element element) {
  const at::Tensor sizes =
      tensor_of({0,  1e-320, 1e-42, 1e-30, 1e-8, 0.5, 1,   2,   2.5,  3,    20,    87,        88,
                 89, 103,    104,   709,   710,  745, 746, 1e5, 1e10, 3e38, 1e300, kInfinity, kNaN},
                element);
  return sizes.outer(tensor_of({1, -1}, element)).flatten();
}

void expect_same_values(const at::Tensor& actual, const at::Tensor& expected, Element element) {
  const double denormal = element == Element::F32 ? 0x1p-149 : 0x1p-1074;
  const at::Tensor size = expected.to(at::kDouble).abs();
  EXPECT_TRUE(is_close(actual, expected, size.mul(4 * epsilon_of(element)).add(denormal)));
  EXPECT_TRUE(actual.eq(0).equal(expected.eq(0)));
}

TEST_F(KernelMath, UnaryStepsMatchATenOnSpecialValues) {
  using T = at::Tensor;
  const std::vector<std::pair<Math, T (T::*)() const>> steps = {
      {Math::Neg, &T::neg},     {Math::Abs, &T::abs},     {Math::Sign, &T::sign},
      {Math::Sqrt, &T::sqrt},   {Math::Rsqrt, &T::rsqrt}, {Math::Reciprocal, &T::reciprocal},
      {Math::Exp, &T::exp},     {Math::Expm1, &T::expm1}, {Math::Log, &T::log},
      {Math::Log1p, &T::log1p}, {Math::Tanh, &T::tanh},   {Math::Sigmoid, &T::sigmoid},
      {Math::Erf, &T::erf},     {Math::Sin, &T::sin},     {Math::Cos, &T::cos},
      {Math::Floor, &T::floor}, {Math::Ceil, &T::ceil}};
  for (const Element element : {Element::F32, Element::F64}) {
    for (const auto& [math, function] : steps) {
      SCOPED_TRACE(static_cast<int>(math));
      const at::Tensor x = special_values(element);
      const at::Tensor actual = apply(math, element, {x});
      const at::Tensor expected = (x.*function)();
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
    const std::vector<std::pair<Math, at::Tensor>> steps = {
        {Math::Add, a.add(b)},         {Math::Sub, a.sub(b)},    {Math::Mul, a.mul(b)},
        {Math::Div, a.div(b)},         {Math::Pow, a.pow(b)},    {Math::Maximum, a.maximum(b)},
        {Math::Minimum, a.minimum(b)}, {Math::Less, a.lt(b)},    {Math::LessEqual, a.le(b)},
        {Math::Equal, a.eq(b)},        {Math::NotEqual, a.ne(b)}};
    for (const auto& [math, expected] : steps) {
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
    if (math != Math::Log) value *= random.pick({1, -1});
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
  for (const double limit : {10.0, 2e4, 2e9}) {
    EXPECT_LE(worst_ulp<T>(Math::Sin, [](X x) { return std::sin(x); }, limit), 2);
    EXPECT_LE(worst_ulp<T>(Math::Cos, [](X x) { return std::cos(x); }, limit), 2);
  }
}

TEST_F(KernelMath, FloatFunctionsAreWithinAFewUlp) { expect_small_errors<float>(88.7); }

TEST_F(KernelMath, DoubleFunctionsAreWithinAFewUlp) { expect_small_errors<double>(709.7); }

}  // namespace
}  // namespace anf::kernels::testing
