// What the kernels of every device are tried on: special values, and random regions.
#pragma once

#include "kernels_support.h"

namespace anf::kernels::testing {

inline at::Tensor special_values(Element element) {
  const at::Tensor sizes =
      tensor_of({0,  1e-320, 1e-42, 1e-30, 1e-8, 0.5, 1,   2,   2.5,  3,    20,    87,        88,
                 89, 103,    104,   709,   710,  745, 746, 1e5, 1e10, 3e38, 1e300, kInfinity, kNaN},
                element);
  return sizes.outer(tensor_of({1, -1}, element)).flatten();
}

inline void expect_same_values(const at::Tensor& actual, const at::Tensor& expected,
                               Element element) {
  const double denormal = element == Element::F32 ? 0x1p-149 : 0x1p-1074;
  const at::Tensor size = expected.to(at::kDouble).abs();
  EXPECT_TRUE(is_close(actual, expected, size.mul(4 * epsilon_of(element)).add(denormal)));
  EXPECT_TRUE(actual.eq(0).equal(expected.eq(0)));
}

inline std::vector<std::pair<Math, at::Tensor>> unary_steps(const at::Tensor& x) {
  return {{Math::Neg, x.neg()},     {Math::Abs, x.abs()},     {Math::Sign, x.sign()},
          {Math::Sqrt, x.sqrt()},   {Math::Rsqrt, x.rsqrt()}, {Math::Reciprocal, x.reciprocal()},
          {Math::Exp, x.exp()},     {Math::Expm1, x.expm1()}, {Math::Log, x.log()},
          {Math::Log1p, x.log1p()}, {Math::Tanh, x.tanh()},   {Math::Sigmoid, x.sigmoid()},
          {Math::Erf, x.erf()},     {Math::Sin, x.sin()},     {Math::Cos, x.cos()},
          {Math::Floor, x.floor()}, {Math::Ceil, x.ceil()}};
}

inline std::vector<std::pair<Math, at::Tensor>> binary_steps(const at::Tensor& a,
                                                             const at::Tensor& b) {
  return {{Math::Add, a.add(b)},         {Math::Sub, a.sub(b)},    {Math::Mul, a.mul(b)},
          {Math::Div, a.div(b)},         {Math::Pow, a.pow(b)},    {Math::Maximum, a.maximum(b)},
          {Math::Minimum, a.minimum(b)}, {Math::Less, a.lt(b)},    {Math::LessEqual, a.le(b)},
          {Math::Equal, a.eq(b)},        {Math::NotEqual, a.ne(b)}};
}

// A random region, with its operands and ATen's value of each step. The steps are exactly rounded,
// so everything but a sum must match to the bit.
class Case {
 public:
  Case(Random& random, const Sizes& shape, bool may_overwrite = true)
      : random_(random), may_overwrite_(may_overwrite) {
    region_.compute = random.real();
    region_.shape = shape;
    for (int i = random.below(4); i >= 0; --i) add_input();
    for (int i = random.below(14); i > 0; --i) add_step();
    for (int i = random.below(4); i >= 0; --i) add_output();
  }

  const Region& region() const { return region_; }

  void check(int threads) const { check(*cpu::prepare(region_), threads); }

  void check(const Kernel& kernel, int threads = 1) const {
    run(kernel, operands_, threads);
    for (size_t i = 0; i < region_.outputs.size(); ++i) {
      const Output& output = region_.outputs[i];
      const at::Tensor& actual = operands_[region_.inputs.size() + i];
      const at::Tensor terms = values_[output.step].to(at::kDouble).mul(output.scale);
      const at::Tensor expected = terms.sum_to_size(actual.sizes()).to(actual.scalar_type());
      const bool is_single = region_.compute == Element::F32 || actual.scalar_type() == at::kFloat;
      const double error = actual.numel() == terms.numel() ? 0 : is_single ? 5e-7 : 1e-13;
      ASSERT_TRUE(is_close(actual, expected, terms.abs().sum_to_size(actual.sizes()).mul(error)))
          << "output " << i << " of " << terms.sizes();
    }
  }

 private:
  Sizes reduced_shape() {
    Sizes shape = region_.shape;
    const int odds = random_.pick({1, 2, 2, 1000, 1000});
    for (int64_t& size : shape) size = random_.one_in(odds) ? 1 : size;
    return shape;
  }

  Element element() {
    if (!random_.one_in(5)) return region_.compute;
    return random_.pick({Element::F32, Element::F64, Element::Bool});
  }

  [[nodiscard]] Access access(const at::Tensor& tensor, Element element) const {
    return {element, tensor.expand(region_.shape).strides().vec()};
  }

  void add(Step step, const at::Tensor& value) {
    region_.steps.push_back(step);
    values_.push_back(value.to(dtype_of(region_.compute)).expand(region_.shape));
  }

  void add_input() {
    const Element stored = element();
    operands_.push_back(random_.strided_tensor(reduced_shape(), stored));
    add({Math::Load, {static_cast<int>(region_.inputs.size())}}, operands_.back().clone());
    region_.inputs.push_back(access(operands_.back(), stored));
    unshared_.push_back(may_overwrite_);
  }

  int some_step() {
    const auto count = static_cast<int>(values_.size());
    return random_.one_in(3) ? count - 1 : random_.below(count);
  }

  void add_step() {
    const std::array<int, 3> at{some_step(), some_step(), some_step()};
    const at::Tensor a = values_[at[0]];
    const at::Tensor b = values_[at[1]];
    const double constant = random_.uniform();
    switch (random_.below(11)) {
      case 0:
        return add({Math::Constant, {}, constant}, a.new_full({}, constant));
      case 1:
        return add({Math::Neg, at}, a.neg());
      case 2:
        return add({Math::Maximum, at}, a.maximum(b));
      case 3:
        return add({Math::Less, at}, a.lt(b));
      case 4:
        return add({Math::Where, at}, b.where(a.ne(0), values_[at[2]]));
      case 5:
      case 6:
        return add({Math::Sub, at}, a.sub(b));
      case 7:
      case 8:
        return add({Math::Mul, at}, a.mul(b));
      default:
        return add({Math::Add, at}, a.add(b));
    }
  }

  void add_output() {
    Output output{some_step(), {}, random_.one_in(5) ? 0.25 : 1};
    const int input = random_.below(std::ssize(region_.inputs));
    if (random_.one_in(3) && unshared_[input] && region_.inputs[input].element != Element::Bool) {
      unshared_[input] = false;
      output.access = region_.inputs[input];
      operands_.push_back(operands_[input]);
    } else {
      const Element stored = element();
      const Sizes shape = stored == Element::Bool ? region_.shape : reduced_shape();
      operands_.push_back(random_.strided_tensor(shape, stored));
      output.access = access(operands_.back(), stored);
    }
    region_.outputs.push_back(output);
  }

  Random& random_;
  bool may_overwrite_;  // An input, with an output.
  Region region_;
  std::vector<at::Tensor> operands_, values_;
  std::vector<bool> unshared_;
};

inline Sizes random_shape(Random& random, int64_t least, int64_t most) {
  while (true) {
    Sizes shape(random.below(5));
    for (int64_t& size : shape) {
      size = random.pick({1, 2, 3, 4, 5, 8, 10, 16, 32, 37, 64, 300, 512, 513, 1024, 9001});
    }
    const int64_t count = c10::multiply_integers(shape);
    if (least <= count && count <= most) return shape;
  }
}

}  // namespace anf::kernels::testing
