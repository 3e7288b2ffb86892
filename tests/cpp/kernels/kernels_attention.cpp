// Attention and its backward against their formulas.
#include "kernels_support.h"

namespace anf::kernels::testing {
namespace {

using KernelAttention = KernelTest;

void run_attention(Attention work, const std::vector<at::Tensor>& operands, int threads) {
  for (const at::Tensor& x : operands)
    work.strides.push_back({x.stride(0), x.stride(1), x.stride(2)});
  run(*cpu::prepare(work), operands, threads);
}

TEST_F(KernelAttention, RandomSizesMatchTheFormulas) {
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    Attention work{random.real(), false, random.one_in(2), 2, 1 + random.below(3)};
    work.queries = 1 + random.below(70);
    work.keys = 1 + random.below(70);
    work.width = random.pick({1, 7, 16, 33});
    work.scale = 0.3;
    const auto matrices = [&](int64_t rows) {
      return random.tensor({work.batch, rows, work.heads, work.width}, work.element)
          .transpose(1, 2);
    };
    const at::Tensor q = matrices(work.queries);
    const at::Tensor k = matrices(work.keys);
    const at::Tensor v = matrices(work.keys);
    const at::Tensor dout = matrices(work.queries);
    at::Tensor scores = q.matmul(k.mT()).mul(work.scale);
    if (work.is_causal) scores.add_(scores.new_full(scores.sizes(), -kInfinity).triu(1));
    const at::Tensor p = scores.softmax(-1);
    const at::Tensor dp = dout.matmul(v.mT());
    const at::Tensor dscores = p.mul(dp.sub(p.mul(dp).sum(-1, true))).mul(work.scale);
    const std::vector<at::Tensor> expected = {p.matmul(v), scores.logsumexp(-1), dscores.matmul(k),
                                              dscores.mT().matmul(q), p.mT().matmul(dout)};

    std::vector<at::Tensor> got;
    got.reserve(expected.size());
    for (const at::Tensor& x : expected) got.push_back(x.new_full(x.sizes(), kNaN));
    run_attention(work, {q, k, v, got[0], got[1]}, 1 + seed % 2);
    work.is_backward = true;
    run_attention(work, {dout, q, k, v, got[0], got[1], got[2], got[3], got[4]}, 1 + seed % 2);
    for (size_t i = 0; i < got.size(); ++i) {
      const double size = 1 + expected[i].abs().max().item<double>();
      EXPECT_TRUE(is_close(got[i], expected[i], 256 * size * epsilon_of(work.element))) << seed;
    }
  }
}

}  // namespace
}  // namespace anf::kernels::testing
