// Whole programs on the mock device, against the same programs on the CPU through ATen.
#include <c10/util/Exception.h>

#include "../mock_cuda.h"
#include "../support.h"
#include "kernels/cuda/module.h"

namespace anf::testing {
namespace {

using mock_cuda::on_device;

class CudaVm : public ::testing::Test {
 protected:
  CudaVm() { kernels::cuda::use_libraries(mock_cuda::library(), mock_cuda::library()); }
  ~CudaVm() override { mock_cuda::state() = {}; }

  // The program returns a tuple. Its last `on_host` tensors stay on the CPU. Returns its bytecode.
  static std::string expect_as_on_cpu(const std::string& program, std::vector<IValue> arguments,
                                      size_t on_host = 0) {
    const auto want = vm::unpack_tuple(run(program, arguments, vm::Tier::Aten));
    for (IValue& argument : std::span(arguments).first(arguments.size() - on_host)) {
      if (argument.isTensor()) argument = on_device(argument.toTensor());
    }
    const vm::Executable executable = compile(program, arguments);
    const auto got = vm::unpack_tuple(executable.run(arguments));
    for (size_t i = 0; i < want.size(); ++i) {
      const at::Tensor& wanted = want[i].toTensor();
      EXPECT_EQ(got[i].toTensor().device(), mock_cuda::kDevice);
      const double tolerance = wanted.scalar_type() == at::kDouble ? 1e-12 : 1e-6;
      EXPECT_TRUE(close(mock_cuda::on_host(got[i].toTensor()), wanted, tolerance)) << i;
    }
    return executable.bytecode().str();
  }
};

constexpr const char* kChain = R"(
  fn f(x, scale, k) {
    z = tanh(mul(mul(slice(t(x), 0, 1, 6), scale), k))
    return (sum.dim_IntList(z, (0,)), mean(mul(z, z)), where.self(gt.Scalar(z, 0.8), z, neg(z)))
  })";

std::vector<IValue> chain_arguments() { return {sample({5, 7}), sample({5}, 1), 1.25}; }

TEST_F(CudaVm, AChainWithViewsNumbersAndSumsIsOneKernel) {
  const std::string code = expect_as_on_cpu(kChain, chain_arguments());
  EXPECT_EQ(count(code, "fused {"), 1U) << code;
  EXPECT_EQ(count(code, "aten"), 0U) << code;
  EXPECT_GT(mock_cuda::state().launches, 0);
}

TEST_F(CudaVm, ASecondDerivativeKeepsToTheDevice) {
  const std::string code = expect_as_on_cpu(R"(
    fn f(x, w, b) {
      g = getitem(grad((sum(mul(sigmoid(add(mm(x, w), b)), b)),), (x,), (none,)), 0)
      d = grad((mean(mul(g, g)),), (x, w, b), (none,))
      return (getitem(d, 0), getitem(d, 1), getitem(d, 2))
    })",
                                            {sample({6, 3}), sample({3, 4}, 1), sample({4}, 2)});
  EXPECT_GT(count(code, "aten mm"), 0U) << code;
  EXPECT_GT(count(code, "fused {"), 0U) << code;
  EXPECT_EQ(count(code, "workspace"), 0U) << code;
}

TEST_F(CudaVm, AScalarTensorOnTheHostIsComputedThereAndPassedByValue) {
  const std::string code =
      expect_as_on_cpu("fn f(x, rate) { r = exp(rate)  return (mul(x, r), mul(sum(x), r)) }",
                       {sample({4}), sample({}, 1)}, 1);
  EXPECT_EQ(count(code, "fused {exp}"), 1U) << code;
  EXPECT_EQ(count(code, "aten"), 0U) << code;
  EXPECT_EQ(mock_cuda::state().waits, 0);
}

TEST_F(CudaVm, TensorsOfTwoDevicesAreLeftForATenToRefuse) {
  const std::vector<IValue> arguments = {on_device(sample({4})), sample({4})};
  EXPECT_THROW(run("fn f(x, y) { return (mul(x, y),) }", arguments), c10::Error);
  EXPECT_EQ(mock_cuda::state().launches, 0);
}

TEST_F(CudaVm, HalvesAreRoundedWhereEagerRoundsThem) {
  for (const auto dtype : {at::kHalf, at::kBFloat16}) {
    const std::string code =
        expect_as_on_cpu(R"(
      fn f(h, x) {
        wide = add(mul(h, x), _to_copy(h, f32))
        narrow = _to_copy(wide, bf16)
        return (sub(_to_copy(narrow, f32), wide), mul(mul(h, h), x), gt.Scalar(h, 0.9), narrow)
      })",
                         {sample({40}).to(dtype), sample({40}, 1).to(at::kFloat)});
    EXPECT_EQ(count(code, "aten _to_copy"), 0U) << code;
    EXPECT_EQ(count(code, "aten mul"), 1U) << code;
  }
}

TEST_F(CudaVm, AnArgumentWithOtherStridesIsCopiedOnTheDevice) {
  const at::Tensor x = sample({3, 3});
  const vm::Executable square = compile("fn f(x) { return mul(x, x) }", {on_device(x)});
  const IValue got = square.run({on_device(x.t())});
  EXPECT_TRUE(close(mock_cuda::on_host(got.toTensor()), x.t().square()));
  EXPECT_THROW(square.run({x}), c10::Error);
}

TEST_F(CudaVm, ATenTakesOverWithOneWarningIfTheLibrariesFail) {
  struct Warnings : c10::WarningHandler {
    void process(const c10::Warning& warning) override { texts.push_back(warning.msg()); }
    std::vector<std::string> texts;
  } warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  for (const char* failing : {"nvrtcCompileProgram", "cuModuleLoadData"}) {
    mock_cuda::state().failing = failing;
    EXPECT_EQ(count(expect_as_on_cpu(kChain, chain_arguments()), "fused {"), 0U);
  }
  EXPECT_EQ(mock_cuda::state().sources.size(), 1U);
  ASSERT_EQ(warnings.texts.size(), 1U);
  EXPECT_EQ(count(warnings.texts[0], "no luck: the log"), 1U);
}

TEST_F(CudaVm, FusionCanBeTurnedOff) {
  setenv("TORCH_ANF_CUDA_FUSION", "0", 1);
  EXPECT_EQ(count(expect_as_on_cpu(kChain, chain_arguments()), "fused {"), 0U);
  unsetenv("TORCH_ANF_CUDA_FUSION");
  EXPECT_TRUE(mock_cuda::state().sources.empty());
}

}  // namespace
}  // namespace anf::testing
