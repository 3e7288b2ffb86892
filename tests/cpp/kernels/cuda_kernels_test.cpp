// Generated CUDA source: run on the mock device against ATen, and compiled by the real NVRTC.
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include "../mock_cuda.h"
#include "../text.h"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/nvrtc.h"
#include "kernels/cuda/passes.h"
#include "kernels/cuda/source.h"
#include "kernels/cuda/writer.h"
#include "kernels_cases.h"

namespace anf::kernels::testing {
namespace {

namespace mock = anf::testing::mock_cuda;
using anf::testing::count;
using anf::testing::message_of;
using cuda::Unavailable;

// Each size over 1 becomes a symbol, whose likely value is far from the one that it gets.
SymbolicRegion with_symbols(const Region& region, Ints& values) {
  SymbolicRegion symbolic = as_symbolic(region);
  std::vector<Shape*> lists = strides_in(symbolic);
  lists.push_back(&symbolic.shape);
  for (Shape* list : lists) {
    for (Size& size : *list) {
      if (size.hint() <= 1) continue;
      const auto number = static_cast<int>(values.size());
      values.push_back(size.hint());
      size = Size(Symbol{number, Symbol::Range::AtLeastZero, number % 3 == 0 ? 2 : 500});
    }
  }
  return symbolic;
}

class CudaKernels : public KernelTest {
 protected:
  CudaKernels() {
    cuda::use_libraries(mock::library(), mock::library());
    mock::state().takes_host_memory = true;
  }
  ~CudaKernels() override { mock::state() = {}; }

  template <class Work>
  static KernelMaker load(const Work& work) {
    cuda::Module module;
    KernelMaker make = cuda::prepare(work, mock::kDevice, module);
    module.load();
    return make;
  }

  static std::shared_ptr<const Kernel> prepare(const Region& region) {
    return load(as_symbolic(region))({});
  }

  static void check_random_regions(int cases, int64_t least, int64_t most) {
    for (int seed = 0; seed < cases && !HasFailure(); ++seed) {
      SCOPED_TRACE(seed);
      Random random(seed);
      const Case example(random, random_shape(random, least, most), false);
      mock::state().runs_backwards = seed % 2 == 1;
      Ints values;
      const KernelMaker make = load(seed % 4 < 2 ? as_symbolic(example.region())
                                                 : with_symbols(example.region(), values));
      example.check(*make(values));
    }
  }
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

// The operands are given gaps, since ATen's vectors overflow early where the C library doesn't.
std::vector<std::pair<Math, at::Tensor>> library_steps(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor x = a.unsqueeze(1).repeat({1, 2}).select(1, 0);
  const at::Tensor y = b.unsqueeze(1).repeat({1, 2}).select(1, 0);
  return {{Math::Round, x.round()},   {Math::Tan, x.tan()},      {Math::Asin, x.asin()},
          {Math::Acos, x.acos()},     {Math::Atan, x.atan()},    {Math::Sinh, x.sinh()},
          {Math::Cosh, x.cosh()},     {Math::Atanh, x.atanh()},  {Math::Exp2, x.exp2()},
          {Math::Log2, x.log2()},     {Math::Log10, x.log10()},  {Math::Erfc, x.erfc()},
          {Math::Lgamma, x.lgamma()}, {Math::Atan2, x.atan2(y)}, {Math::Hypot, x.hypot(y)},
          {Math::Fmod, x.fmod(y)}};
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

TEST_F(CudaKernels, SmallRegionsMatchATen) { check_random_regions(80, 1, 600); }

TEST_F(CudaKernels, RegionsOfManyBlocksMatchATen) { check_random_regions(40, 500, 40'000); }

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
    std::ranges::move(library_steps(a, b), std::back_inserter(steps));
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
  EXPECT_EQ(cuda::plan_passes(as_symbolic(copy)).at(0).region.shape, Shape{3500});
  Region sums = column_sums(50, 70);
  EXPECT_FALSE(cuda::plan_passes(as_symbolic(sums)).at(0).sharing.terms_are_adjacent);
  sums.inputs = {transposed};
  EXPECT_TRUE(cuda::plan_passes(as_symbolic(sums)).at(0).sharing.terms_are_adjacent);
}

TEST_F(CudaKernels, AValueOnTheHostIsAnArgumentAndWorkGoesToTheCurrentStream) {
  const Region scale{Element::F32,
                     {3},
                     {{Element::F64, {0}, true}, {Element::F32, {1}}},
                     {{Math::Load, {0}}, {Math::Load, {1}}, {Math::Mul, {0, 1}}},
                     {{2, {Element::F32, {1}}}}};
  const auto kernel = prepare(scale);
  mock::state().takes_host_memory = false;
  const at::Tensor x = tensor_of({1, 2, 3}, Element::F32);
  const at::Tensor y = x.clone();
  for (const int64_t stream : {7, 8}) {
    mock::state().stream = stream;
    run(*kernel, {tensor_of({static_cast<double>(stream)}, Element::F64), mock::on_device(x),
                  mock::on_device(y)});
    EXPECT_EQ(mock::state().launch_stream, stream);
  }
  EXPECT_TRUE(y.equal(tensor_of({8, 16, 24}, Element::F32)));
}

TEST_F(CudaKernels, OneKernelSumsAnyCountOfRows) {
  SymbolicRegion region = as_symbolic(column_sums(2, 3));
  region.shape[0] = Size(Symbol{0, Symbol::Range::AtLeastZero});
  const KernelMaker make = load(region);
  Random random(0);
  for (const auto& [rows, launches] : {std::pair{0, 1}, {1, 1}, {700, 1}, {50'001, 2}}) {
    const at::Tensor x = random.tensor({rows, 3}, Element::F32);
    const at::Tensor sums = x.new_ones({3});
    mock::state().launches = 0;
    run(*make(Ints{rows}), {x, sums});
    EXPECT_TRUE(is_close(sums, x.to(at::kDouble).sum(0), 1e-3)) << rows;
    EXPECT_EQ(mock::state().launches, launches);
  }
  EXPECT_EQ(mock::state().sources.size(), 1U);
}

TEST_F(CudaKernels, MoreSumsThanSharedMemoryHoldsTakeTurns) {
  Region region = column_sums(100, 3);
  for (int i = 1; i < 30; ++i) {
    region.steps.push_back({Math::Add, {0, i - 1}});
    region.outputs.push_back({i, region.outputs[0].access});
  }
  const at::Tensor x = Random(0).tensor({100, 3}, Element::F32).mul(8).round();
  const at::Tensor sums = x.new_empty({30, 3});
  std::vector<at::Tensor> operands = sums.unbind();
  operands.insert(operands.begin(), x);
  for (const bool runs_backwards : {false, true}) {
    mock::state().runs_backwards = runs_backwards;
    run(*prepare(region), operands);
    EXPECT_TRUE(sums.equal(x.sum(0).expand({30, 3}).cumsum(0)));
  }
}

TEST_F(CudaKernels, GathersAndScatterAddsCheckEachIndex) {
  const at::Tensor table = Random(0).tensor({7, 5}, Element::F64);
  const at::Tensor terms = Random(1).tensor({4, 5}, Element::F64);
  const at::Tensor indices = tensor_of({6, -7, 2, 6}, Element::F64).to(at::kLong);
  const at::Tensor picked = terms.clone();
  const at::Tensor sums = table.clone();
  Indexed work{Element::F64, false, true, 4, 7, 5};
  run(*load(work)({}), {table, indices, picked});
  EXPECT_TRUE(picked.equal(table.index_select(0, indices.remainder(7))));
  work.adds = true;
  run(*load(work)({}), {table, indices, terms, sums});
  EXPECT_TRUE(is_close(sums, table.index_add(0, indices.remainder(7), terms), 1e-14));
  EXPECT_EQ(mock::state().asserts, 0);

  work.wraps = false;
  run(*load(work)({}), {{}, indices, terms, sums});
  EXPECT_EQ(mock::state().asserts, 5);
  EXPECT_TRUE(sums[2].equal(terms[2]));
  EXPECT_FALSE(sums[0].any().item<bool>());
}

TEST_F(CudaKernels, AConcatenationLeavesZerosBetweenItsParts) {
  const at::Tensor a = Random(0).tensor({3, 40}, Element::F32).t();
  const at::Tensor b = Random(1).tensor({40}, Element::F32);
  const at::Tensor whole = a.new_ones({40, 9});
  const SymbolicConcat concat{4, 360, {{{40, 3}, {9, 2}, {1, 40}, 1}, {{40}, {9}, {1}, 8}}};
  run(*load(concat)({}), {a, b, whole});
  EXPECT_TRUE(
      whole.equal(whole.new_zeros({40, 9}).slice_scatter(a, 1, 1, 6, 2).select_scatter(b, 1, 8)));
}

TEST_F(CudaKernels, CodeIsCompiledOnceAndOutlivesItsKernels) {
  prepare(column_sums(4, 5));
  prepare(column_sums(4, 5));
  EXPECT_EQ(mock::state().sources.size(), 1U);
  EXPECT_EQ(mock::state().target, "--gpu-architecture=sm_86");
  EXPECT_EQ(mock::state().modules, 1);
}

TEST_F(CudaKernels, ADeviceThatIsNewerThanNvrtcGetsPtx) {
  mock::state().architecture = 120;
  const at::Tensor x = Random(0).tensor({4, 5}, Element::F32);
  const at::Tensor sums = x.new_empty({5});
  run(*prepare(column_sums(4, 5)), {x, sums});
  EXPECT_EQ(mock::state().target, "--gpu-architecture=compute_90");
  EXPECT_TRUE(is_close(sums, x.sum(0), 1e-6));
  mock::state().architecture = 61;
  EXPECT_THROW(prepare(column_sums(4, 6)), Unavailable);
}

TEST_F(CudaKernels, EachFailureIsReportedAndRemembered) {
  for (const char* name : {"nvrtcCompileProgram", "cuModuleLoadData", "cuModuleGetFunction"}) {
    cuda::use_libraries(mock::library(), mock::library());
    mock::state() = {};
    prepare(column_sums(4, 4));
    mock::state().failing = name;
    for (const int64_t columns : {5, 6}) {
      const std::string message =
          message_of<Unavailable>([&] { prepare(column_sums(4, columns)); });
      EXPECT_EQ(message, name[0] == 'n' ? "no luck: the log" : "CUDA error 2: no luck");
    }
    EXPECT_EQ(mock::state().sources.size(), 2U);
    EXPECT_NO_THROW(prepare(column_sums(4, 4)));
  }
  mock::state().failing = "cuInit";
  EXPECT_THROW(cuda::Driver{mock::library()}, Unavailable);
  EXPECT_THROW(cuda::Driver{cuda::open_library({"libm.so.6"})}, Unavailable);
  EXPECT_THROW(cuda::open_library({"libanf_absent.so"}), Unavailable);
}

TEST(CudaSource, EachTargetRefusesWhatOnlyTheOtherHas) {
  EXPECT_THROW(ir::parse("{ %0:ptr = barrier yield }"), std::invalid_argument);
  EXPECT_THROW(ir::parse("{ %0:ptr = %1:f16 = load %0 yield }"), std::invalid_argument);
  const ir::Function vectors = ir::parse("{ %0:ptr = %1:f32x4 = load %0 yield }");
  EXPECT_THROW(cuda::to_cuda(vectors, 1), std::invalid_argument);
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

TEST_F(RealNvrtc, CompilesEveryKindOfKernelForBothArchitectures) {
  std::vector<Region> regions = {long_space(), column_sums(100'000, 3)};
  regions.push_back(conversion(Element::F16, Element::BF16, 9));
  regions.push_back(conversion(Element::BF16, Element::F16, 9));
  regions.back().inputs[0] = {Element::BF16, {0}, true};
  for (const Element element : {Element::F32, Element::F64}) {
    regions.push_back(every_step(element, 9));
    regions.push_back(constants(element));
  }
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    regions.push_back(Case(random, random_shape(random, 1, 40'000)).region());
  }
  cuda::Module module;
  for (size_t i = 0; i < regions.size(); ++i) {
    Ints values;
    cuda::prepare(i % 2 == 0 ? as_symbolic(regions[i]) : with_symbols(regions[i], values),
                  mock::kDevice, module);
  }
  for (const Element element : {Element::F32, Element::F64})
    cuda::prepare(Indexed{element, true, true, 4, 7, 5}, mock::kDevice, module);
  cuda::prepare(SymbolicConcat{2, 9, {{{4}, {2}, {1}, 1}}}, mock::kDevice, module);
  for (const int architecture : {80, 90}) {
    const std::string code = nvrtc->compile(module.source(), architecture);
    EXPECT_EQ(code.substr(1, 3), "ELF");
    EXPECT_GT(count(code, cuda::kernel_name(regions.size() - 1)), 0U);
  }
}

// A copy of the words in each thread's local memory would make every kernel slow.
TEST_F(RealNvrtc, GivesPtxForADeviceThatItDoesNotKnowAndReadsTheWordsInPlace) {
  cuda::Module module;
  Ints values;
  cuda::prepare(with_symbols(column_sums(100'000, 3), values), mock::kDevice, module);
  const std::string code = nvrtc->compile(module.source(), 990);
  EXPECT_EQ(count(code, ".entry " + cuda::kernel_name(0)), 1U);
  EXPECT_GT(count(code, "ld.global"), 0U);
  EXPECT_GT(count(code, "ld.shared"), 0U);
  EXPECT_EQ(count(code, ".local"), 0U);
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
