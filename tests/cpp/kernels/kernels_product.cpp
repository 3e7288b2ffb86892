// Matrix products against ATen.
#include "kernels/cpu/blas.h"
#include "kernels_support.h"

namespace anf::kernels::testing {
namespace {

using KernelProduct = KernelTest;

using Prepare = std::unique_ptr<const Kernel> (*)(const Product&);

at::Tensor random_operand(Random& random, const Sizes& shape, Element element, int broadcast_odds) {
  Sizes stored = shape;
  for (int64_t& size : stored) size = random.one_in(broadcast_odds) ? 1 : size;
  if (random.one_in(2)) return random.strided_tensor(stored, element).expand(shape);
  std::swap(stored[1], stored[2]);
  return random.strided_tensor(stored, element).transpose(1, 2).expand(shape);
}

std::array<int64_t, 3> strides_of(const at::Tensor& t) {
  return {t.stride(0), t.stride(1), t.stride(2)};
}

void check_product(Random& random, Product p, Prepare prepare, int threads) {
  const at::Tensor left = random_operand(random, {p.batch, p.m, p.k}, p.element, 15);
  const at::Tensor right = random_operand(random, {p.batch, p.k, p.n}, p.element, 15);
  const at::Tensor guarded = random.tensor({p.batch * p.m * p.n + 16}, p.element);
  const at::Tensor guard = guarded.slice(0, -16).clone();
  const at::Tensor out = guarded.slice(0, 0, -16).view({p.batch, p.m, p.n});
  at::Tensor expected = left.to(at::kDouble).bmm(right.to(at::kDouble));
  at::Tensor addend;
  p.left = strides_of(left);
  p.right = strides_of(right);
  p.has_addend = random.one_in(2);
  if (p.has_addend) {
    addend = random.one_in(3) ? out : random_operand(random, out.sizes().vec(), p.element, 3);
    p.addend = strides_of(addend);
    expected = expected.add(addend);
  } else {
    out.fill_(kNaN);
  }
  run(*prepare(p), {left, right, addend, out}, threads);
  EXPECT_TRUE(is_close(out, expected, 100 * epsilon_of(p.element) * static_cast<double>(p.k)))
      << "k is " << p.k;
  EXPECT_TRUE(guarded.slice(0, -16).equal(guard));
}

void check_random_products(int cases, int64_t least, int64_t most, int threads, Prepare prepare) {
  for (int seed = 0; seed < cases && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto size = [&] {
      return random.pick({1, 1, 2, 3, 1 + random.below(20), 1 + random.below(80), 16, 32, 64,
                          100 + random.below(500), 4200});
    };
    Product p;
    while (true) {
      p = {random.real(), random.pick({1, 1, 1, 2, 13}), size(), size(), size()};
      const int64_t work = p.batch * p.m * p.n * p.k;
      const int64_t memory = p.batch * std::max({p.m * p.n, p.m * p.k, p.k * p.n});
      if (least <= work && work <= most && memory < 300'000) break;
    }
    check_product(random, p, prepare, 1 + seed % threads);
  }
}

TEST_F(KernelProduct, SmallProductsMatchATen) {
  check_random_products(1500, 1, 50'000, 1, cpu::prepare);
}

TEST_F(KernelProduct, ThreadedProductsMatchATen) {
  check_random_products(120, 200'000, 30'000'000, 4, cpu::prepare);
}

TEST_F(KernelProduct, BlasProductsMatchATen) {
  check_random_products(200, 1, 200'000, 1, cpu::prepare_blas);
}

}  // namespace
}  // namespace anf::kernels::testing
