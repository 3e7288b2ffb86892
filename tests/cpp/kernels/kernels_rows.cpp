// Softmax, log-softmax, layer norm and their backwards against ATen.
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "kernels_support.h"

namespace anf::kernels::testing {
namespace {

using KernelRows = KernelTest;

constexpr double kEpsilon = 1e-5;

at::Tensor wide(const at::Tensor& t) { return t.defined() ? t.to(at::kDouble) : t; }

// ATen adds a float64 row in float64, and on a long row its error passes the bound checked here.
at::Tensor row_sums(const at::Tensor& terms) {
  const at::Tensor dense = wide(terms).contiguous();
  std::vector<double> sums;
  for (int64_t row = 0; row < dense.size(0); ++row) {
    const double* first = dense.const_data_ptr<double>() + row * dense.size(1);
    sums.push_back(static_cast<double>(std::accumulate(first, first + dense.size(1), 0.0L)));
  }
  return tensor_of(sums, Element::F64).unsqueeze(1);
}

// Runs in place half of the time. An undefined `expected` is an output that is not asked for.
void check(Random& random, RowMath math, std::vector<at::Tensor> operands,
           const std::vector<at::Tensor>& expected, double ulp = 16) {
  const at::Tensor first = operands[0] = operands[0].clone();
  const Element element = first.scalar_type() == at::kFloat ? Element::F32 : Element::F64;
  const size_t inputs = operands.size();
  for (const at::Tensor& e : expected) {
    operands.push_back(e.defined() ? first.new_full(e.sizes(), kNaN) : e);
  }
  if (expected[0].defined() && random.one_in(2)) operands[inputs] = first;
  run(*cpu::prepare(Rows{math, element, first.size(0), first.size(1), kEpsilon}), operands,
      first.numel() > 20'000 ? random.pick({1, 2, 3}) : 1);
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!expected[i].defined()) continue;
    const double size = 1 + expected[i].nan_to_num(0, 0, 0).abs().max().item<double>();
    EXPECT_TRUE(is_close(operands[inputs + i], expected[i], ulp * epsilon_of(element) * size))
        << "output " << i << " of function " << static_cast<int>(math);
  }
}

void check_softmaxes(Random& random, const at::Tensor& x, const at::Tensor& dy) {
  const at::Tensor y = x.softmax(1);
  const at::Tensor log = x.log_softmax(1);
  check(random, RowMath::Softmax, {x}, {wide(x).softmax(1)});
  check(random, RowMath::LogSoftmax, {x}, {wide(x).log_softmax(1)}, 64);
  check(random, RowMath::SoftmaxBackward, {dy, y},
        {wide(dy).sub(row_sums(wide(dy).mul(y))).mul(y)});
  check(random, RowMath::LogSoftmaxBackward, {dy, log},
        {wide(dy).sub(wide(log).exp().mul(row_sums(dy)))});
}

void check_layer_norm(Random& random, const at::Tensor& x, const at::Tensor& dy, Element element) {
  const Sizes row{x.size(1)};
  const at::Tensor none;
  const at::Tensor weight = random.one_in(3) ? none : random.tensor(row, element);
  const at::Tensor bias = random.one_in(3) ? none : random.tensor(row, element);
  const auto [y, mean, rstd] =
      at::native_layer_norm(wide(x), row, wide(weight), wide(bias), kEpsilon);
  const double ulp = 64 * (1 + rstd.max().item<double>());
  check(random, RowMath::LayerNorm, {x, weight, bias}, {y, mean, rstd}, ulp);
  const auto [dx, dweight, dbias] =
      at::native_layer_norm_backward(wide(dy), wide(x), row, mean, rstd, wide(weight), wide(bias),
                                     {!random.one_in(4), weight.defined(), bias.defined()});
  check(random, RowMath::LayerNormBackward,
        {dy, x, mean.to(x.scalar_type()), rstd.to(x.scalar_type()), weight}, {dx, dweight, dbias},
        4 * ulp);
}

TEST_F(KernelRows, RandomRowsMatchATen) {
  for (int seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Element element = random.real();
    const int64_t columns = random.pick({1, 3, 10, 16, 1 + random.below(150), 768, 50257});
    const int64_t rows = 1 + random.below(1 + (seed % 4 == 0 ? 120'000 : 2000) / columns);
    const at::Tensor x = random.tensor({rows, columns}, element);
    const at::Tensor dy = random.tensor({rows, columns}, element);
    check_softmaxes(random, x.mul(random.pick({1, 100})), dy);
    check_layer_norm(random, x, dy, element);
  }
}

TEST_F(KernelRows, SoftmaxTreatsInfinitiesAndNaNAsATenDoes) {
  Random random(0);
  for (const Element element : {Element::F32, Element::F64}) {
    for (const int64_t columns : {1, 5, 16, 77}) {
      for (const double special : {-kInfinity, kInfinity, kNaN}) {
        const at::Tensor x = random.tensor({columns + 1, columns}, element);
        x.diagonal().fill_(special);
        x[columns].fill_(special);
        check_softmaxes(random, x, random.tensor({columns + 1, columns}, element));
      }
    }
  }
}

TEST_F(KernelRows, LayerNormSurvivesALargeOffset) {
  Random random(0);
  const at::Tensor x = random.tensor({4, 1000}, Element::F32).add(1e4);
  const auto [y, mean, rstd] = at::native_layer_norm(wide(x), {1000}, {}, {}, kEpsilon);
  const std::vector<at::Tensor> operands{
      x, {}, {}, x.clone(), x.new_empty({4, 1}), x.new_empty({4, 1})};
  run(*cpu::prepare(Rows{RowMath::LayerNorm, Element::F32, 4, 1000, kEpsilon}), operands);
  EXPECT_TRUE(is_close(operands[3], y, 5e-4));
  EXPECT_TRUE(is_close(operands[5], rstd, 1e-6));
}

}  // namespace
}  // namespace anf::kernels::testing
