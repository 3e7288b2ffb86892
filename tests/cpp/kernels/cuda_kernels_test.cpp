// Generated CUDA source: run on the mock device against ATen, and compiled by the real NVRTC.
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include "../mock_cuda.h"
#include "../text.h"
#include "kernels_cases.h"

namespace anf::kernels::testing {
namespace {

namespace mock = anf::testing::mock_cuda;
using anf::testing::count;
using anf::testing::message_of;
using cuda::Unavailable;

class CudaKernels : public KernelTest {
 protected:
  ~CudaKernels() override { mock::state() = {}; }

  std::unique_ptr<const Kernel> prepare(const Region& region) {
    return compiler_.prepare(region, mock::kDevice);
  }

  void check_random_regions(int cases, int64_t least, int64_t most) {
    for (int seed = 0; seed < cases && !HasFailure(); ++seed) {
      SCOPED_TRACE(seed);
      Random random(seed);
      const Case example(random, random_shape(random, least, most));
      mock::state().runs_backwards = seed % 2 == 1;
      example.check(*prepare(example.region()));
    }
  }

 private:
  cuda::Compiler compiler_{mock::library(), mock::library()};
};

// Every step that has operands, each of the inputs 0, 1 and 2, and each with an output.
Region every_step(Element element, int64_t size) {
  Region region{element, {size}, std::vector(3, Access{element, {1}})};
  region.steps = {{Math::Load, {0}}, {Math::Load, {1}}, {Math::Load, {2}}};
  for (auto math = static_cast<int>(Math::Neg); math <= static_cast<int>(Math::Where); ++math) {
    region.outputs.push_back({static_cast<int>(region.steps.size()), {element, {1}}});
    region.steps.push_back({static_cast<Math>(math), {0, 1, 2}});
  }
  return region;
}

Region conversion(Element from, Element to, int64_t size) {
  return {Element::F32, {size}, {{from, {1}}}, {{Math::Load}}, {{0, {to, {1}}}}};
}

Region column_sums(int64_t rows, int64_t columns) {
  const Access matrix{Element::F32, {columns, 1}};
  return {Element::F32, {rows, columns}, {matrix}, {{Math::Load}}, {{0, {Element::F32, {0, 1}}}}};
}

const std::vector<double> kConstants = {0.1, -0.0, 1e-42, 1e300, -kInfinity, kNaN};

Region constants(Element element) {
  Region region{element};
  for (const double constant : kConstants) {
    region.outputs.push_back({static_cast<int>(region.steps.size()), {element}});
    region.steps.push_back({Math::Constant, {}, constant});
  }
  return region;
}

// out[i, j] = rows[i] < columns[j], for 2^33 pairs.
constexpr int64_t kLong = int64_t{1} << 17;
Region long_space() {
  return {Element::F32,
          {kLong / 2, kLong},
          {{Element::F32, {1, 0}}, {Element::F32, {0, 1}}},
          {{Math::Load, {0}}, {Math::Load, {1}}, {Math::Less, {0, 1}}},
          {{2, {Element::Bool, {kLong, 1}}}}};
}

TEST_F(CudaKernels, SmallRegionsMatchATen) { check_random_regions(150, 1, 600); }

TEST_F(CudaKernels, RegionsOfManyBlocksMatchATen) { check_random_regions(80, 500, 40'000); }

TEST_F(CudaKernels, EveryStepMatchesATenOnSpecialValues) {
  for (const Element element : {Element::F32, Element::F64}) {
    const at::Tensor values = special_values(element);
    const at::Tensor a = values.repeat(values.numel());
    const at::Tensor b = values.repeat_interleave(values.numel());
    const Region region = every_step(element, a.numel());
    std::vector<at::Tensor> operands = {a, b, a.flip(0)};
    for (size_t i = 0; i < region.outputs.size(); ++i) operands.push_back(a.new_empty(a.sizes()));
    run(*prepare(region), operands);

    auto steps = unary_steps(a);
    std::ranges::move(binary_steps(a, b), std::back_inserter(steps));
    steps.emplace_back(Math::Where, b.where(a.ne(0), a.flip(0)));
    ASSERT_EQ(steps.size(), region.outputs.size());
    for (const auto& [math, expected] : steps) {
      SCOPED_TRACE(static_cast<int>(math));
      const int position = 3 + static_cast<int>(math) - static_cast<int>(Math::Neg);
      expect_same_values(operands[position], expected, element);
    }
  }
}

TEST_F(CudaKernels, ConstantsKeepTheirBits) {
  for (const Element element : {Element::F32, Element::F64}) {
    const at::Tensor expected = tensor_of(kConstants, element);
    const at::Tensor actual = expected.new_ones(expected.sizes());
    run(*prepare(constants(element)), actual.unbind());
    EXPECT_TRUE(is_close(actual, expected, 0.0));
    EXPECT_TRUE(actual.signbit().equal(expected.signbit()));
  }
}

TEST_F(CudaKernels, HalvesWidenExactlyAndRoundToEven) {
  std::vector<double> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), -(1 << 15));
  for (const auto& [element, dtype] :
       {std::pair{Element::F16, at::kHalf}, {Element::BF16, at::kBFloat16}}) {
    const at::Tensor every = tensor_of(patterns, Element::F64).to(at::kShort).view(dtype);
    const at::Tensor wide = every.new_empty(every.sizes(), at::kFloat);
    run(*prepare(conversion(element, Element::F32, every.numel())), {every, wide});
    EXPECT_TRUE(is_close(wide, every, 0.0));

    const auto narrow = prepare(conversion(Element::F32, element, every.numel()));
    for (const double share : {0.25, 0.5, 0.75}) {
      const at::Tensor between = wide.lerp(wide.roll(1), share);
      const at::Tensor rounded = every.clone();
      run(*narrow, {between, rounded});
      EXPECT_TRUE(is_close(rounded, between.to(dtype), 0.0)) << share;
    }
  }
}

TEST_F(CudaKernels, ALongSumIsSplitAndHasTheSameBitsInAnyOrder) {
  Random random(0);
  for (const int64_t columns : {1, 3, 100}) {
    const at::Tensor x = random.tensor({300'000 / columns, columns}, Element::F32).add(3);
    const auto kernel = prepare(column_sums(x.size(0), columns));
    const at::Tensor sums = x.new_empty({2, columns});
    mock::state().launches = 0;
    for (const int i : {0, 1}) {
      mock::state().runs_backwards = i == 1;
      run(*kernel, {x, sums[i]});
    }
    EXPECT_EQ(mock::state().launches, 4);
    EXPECT_TRUE(sums[0].equal(sums[1]));
    const at::Tensor exact = x.to(at::kDouble).sum(0);
    EXPECT_TRUE(is_close(sums[0], exact, exact.mul(epsilon_of(Element::F32))));
  }
}

TEST_F(CudaKernels, IndicesPastFourBillionDoNotWrap) {
  const at::Tensor rows = at::empty({kLong / 2}).fill_(kLong);
  rows[-1].fill_(kLong - 100);
  const at::Tensor columns = at::empty({kLong}).fill_(1).cumsum(0);
  // Only the pages that are touched take memory.
  constexpr size_t kBytes = kLong / 2 * kLong;
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const auto unmap = [](void* start) { munmap(start, kBytes); };
  const at::Tensor out = at::from_blob(memory, {kLong / 2, kLong}, unmap, at::kBool);
  const at::Tensor end = out[-1].slice(0, -cuda::kBlockThreads);
  mock::state().runs_last_block = true;
  run(*prepare(long_space()), {rows, columns, out});
  EXPECT_TRUE(end.equal(columns.slice(0, -cuda::kBlockThreads).gt(kLong - 100)));
}

TEST_F(CudaKernels, NeighbouringThreadsReadNeighbouringMemory) {
  const Access transposed{Element::F32, {1, 50}};
  const Region copy{Element::F32, {50, 70}, {transposed}, {{Math::Load}}, {{0, transposed}}};
  EXPECT_EQ(cuda::plan_passes(copy).list.at(0).shape, Sizes{3500});
  Region sums = column_sums(50, 70);
  EXPECT_FALSE(cuda::plan_passes(sums).list.at(0).terms_are_adjacent);
  sums.inputs = {transposed};
  EXPECT_TRUE(cuda::plan_passes(sums).list.at(0).terms_are_adjacent);
}

TEST_F(CudaKernels, AValueOnTheHostIsAnArgumentAndWorkGoesToTheCurrentStream) {
  const Region scale{Element::F32,
                     {3},
                     {{Element::F64, {0}, true}, {Element::F32, {1}}},
                     {{Math::Load, {0}}, {Math::Load, {1}}, {Math::Mul, {0, 1}}},
                     {{2, {Element::F32, {1}}}}};
  const auto kernel = prepare(scale);
  EXPECT_EQ(count(mock::state().sources.at(0), "const double p0"), 1U);
  const at::Tensor x = tensor_of({1, 2, 3}, Element::F32);
  for (const int64_t stream : {7, 8}) {
    mock::state().stream = stream;
    run(*kernel, {tensor_of({static_cast<double>(stream)}, Element::F64), x, x});
    EXPECT_EQ(mock::state().launch_stream, stream);
  }
  EXPECT_TRUE(x.equal(tensor_of({56, 112, 168}, Element::F32)));
}

TEST_F(CudaKernels, EqualRegionsShareCodeUntilTheLastIsFreed) {
  auto first = prepare(column_sums(4, 5));
  auto second = prepare(column_sums(4, 5));
  EXPECT_EQ(mock::state().sources.size(), 1U);
  EXPECT_EQ(mock::state().target, "--gpu-architecture=sm_86");
  first.reset();
  EXPECT_EQ(mock::state().modules, 1);
  second.reset();
  EXPECT_EQ(mock::state().modules, 0);
}

TEST_F(CudaKernels, EachFailureIsReportedAndLeavesNothingLoaded) {
  for (const char* name : {"nvrtcCompileProgram", "cuModuleLoadData", "cuModuleGetFunction"}) {
    mock::state().failing = name;
    const std::string message = message_of<Unavailable>([&] { prepare(column_sums(4, 5)); });
    EXPECT_EQ(message, name[0] == 'n' ? "no luck: the log" : "CUDA error 2: no luck");
    EXPECT_EQ(mock::state().modules, 0);
  }
  mock::state().failing = "cuInit";
  EXPECT_THROW(cuda::Driver{mock::library()}, Unavailable);
  EXPECT_THROW(cuda::Driver{cuda::open_library({"libm.so.6"})}, Unavailable);
  EXPECT_THROW(cuda::open_library({"libanf_absent.so"}), Unavailable);
}

class RealNvrtc : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    try {
      nvrtc.emplace(cuda::open_nvrtc());
    } catch (const Unavailable& absent) {
      GTEST_SKIP() << absent.what() << ": requirements-dev.txt names its package";
    }
  }

  std::optional<cuda::Nvrtc> nvrtc;
};

TEST_F(RealNvrtc, CompilesEveryKindOfRegionForBothArchitectures) {
  std::vector<Region> regions = {long_space(), column_sums(100'000, 3)};
  regions.push_back(conversion(Element::F16, Element::BF16, 9));
  regions.push_back(conversion(Element::BF16, Element::F16, 9));
  regions.back().inputs[0] = {Element::BF16, {0}, true};
  for (const Element element : {Element::F32, Element::F64}) {
    regions.push_back(every_step(element, 9));
    regions.push_back(constants(element));
  }
  for (int seed = 0; seed < 30; ++seed) {
    Random random(seed);
    regions.push_back(Case(random, random_shape(random, 1, 40'000)).region());
  }
  for (const Region& region : regions) {
    const cuda::Source source = cuda::generate(region);
    for (const int architecture : {80, 90}) {
      const std::string code = nvrtc->compile(source.text, architecture);
      EXPECT_EQ(code.substr(1, 3), "ELF");
      EXPECT_GT(count(code, source.launches.back().function), 0U);
    }
  }
}

TEST_F(RealNvrtc, AFailureCarriesTheCompilersWords) {
  const auto failure = [&](const char* source, int architecture) {
    return message_of<Unavailable>([&] { nvrtc->compile(source, architecture); });
  };
  EXPECT_EQ(count(failure("__global__ void f() { missing(); }", 80), "\"missing\""), 1U);
  EXPECT_GT(count(failure("", 1), "architecture"), 0U);
}

}  // namespace
}  // namespace anf::kernels::testing
