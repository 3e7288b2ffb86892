// Regions against ATen: layouts, sums, aliasing and threads.
#include "kernels_cases.h"

namespace anf::kernels::testing {
namespace {

using KernelRegion = KernelTest;

void check_random_regions(int cases, int64_t least, int64_t most, int threads) {
  for (int seed = 0; seed < cases && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Case(random, random_shape(random, least, most)).check(1 + seed % threads);
  }
}

TEST_F(KernelRegion, SmallRegionsMatchATen) { check_random_regions(1000, 1, 600, 1); }

TEST_F(KernelRegion, MediumRegionsMatchATen) { check_random_regions(600, 500, 20'000, 1); }

TEST_F(KernelRegion, ThreadedRegionsMatchATen) { check_random_regions(60, 60'000, 200'000, 3); }

// These have long sums with many results, which are kept in doubles in memory.
TEST_F(KernelRegion, LargeRegionsMatchATen) {
  int seed = 0;
  for (const Sizes& shape :
       {Sizes{3, 9001}, Sizes{2, 3, 9001}, Sizes{2, 9001, 3}, Sizes{3, 5, 2100}}) {
    for (int i = 0; i < 20; ++i) {
      Random random(++seed);
      Case(random, shape).check(1 + seed % 3);
    }
  }
  Random random(seed);
  Case(random, {1100, 1024}).check(2);
}

TEST_F(KernelRegion, LongSumsStayAccurateAndRepeatable) {
  for (const int64_t columns : {1, 2, 32, 1000}) {
    const int64_t rows = 4'000'000 / columns;
    const Region region{Element::F32,
                        {rows, columns},
                        {{Element::F32, {columns, 1}}},
                        {{Math::Load}},
                        {{0, {Element::F32, {0, 1}}}}};
    const at::Tensor x = at::empty({rows, columns}, at::kFloat).fill_(0.1);
    const at::Tensor first = x.new_empty({columns});
    const at::Tensor second = x.new_empty({columns});
    run(*cpu::prepare(region), {x, first}, 3);
    run(*cpu::prepare(region), {x, second}, 3);
    const double exact = static_cast<double>(rows) * 0.1F;
    EXPECT_TRUE(is_close(first, tensor_of({exact}, Element::F64).expand(columns), 4e-7 * exact));
    EXPECT_TRUE(first.equal(second));
  }
}

TEST_F(KernelRegion, ManyOperandsAndLiveValuesFit) {
  constexpr int kInputs = 100;
  Random random(0);
  Region region{Element::F32, {301}};
  std::vector<at::Tensor> operands;
  for (int i = 0; i < kInputs; ++i) {
    operands.push_back(random.tensor({301}, Element::F32));
    region.inputs.push_back({Element::F32, {1}});
    region.steps.push_back({Math::Load, {i}});
  }
  at::Tensor expected = operands.back();
  for (int i = 0; i < kInputs - 1; ++i) {
    region.steps.push_back({Math::Add, {kInputs - 1 + i, i}});
    expected = expected.add(operands[i]);
  }
  region.outputs.push_back({2 * kInputs - 2, {Element::F32, {1}}});
  operands.push_back(expected.new_empty({301}));
  run(*cpu::prepare(region), operands);
  EXPECT_TRUE(operands.back().equal(expected));
}

}  // namespace
}  // namespace anf::kernels::testing
