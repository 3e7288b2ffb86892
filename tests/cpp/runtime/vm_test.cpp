#include "../support.h"
#include "ops/number.h"

namespace anf::testing {
namespace {

// Checks the fused tier against the ATen tier, and returns its bytecode.
std::string expect_tiers_agree(const std::string& program, const std::vector<IValue>& arguments) {
  const vm::Executable fused = compile(program, arguments);
  const auto got = vm::unpack_tuple(fused.run(arguments));
  const auto want = vm::unpack_tuple(run(program, arguments, vm::Tier::Aten));
  for (size_t i = 0; i < want.size(); ++i) {
    const bool is_single = want[i].toTensor().scalar_type() == at::kFloat;
    EXPECT_TRUE(close(got[i], want[i].toTensor(), is_single ? 1e-5 : 1e-12)) << program;
  }
  return fused.bytecode().str();
}

TEST(Fusion, AChainWithBroadcastsAndSumsIsOneKernel) {
  const std::string code = expect_tiers_agree(R"(
    fn f(x, scale, k) {
      z = tanh(mul(mul(t(x), scale), k))
      return (sum.dim_IntList(z, (0,)), mean(mul(z, z)), where.self(gt.Scalar(z, 0.8), z, neg(z)))
    })",
                                              {sample({5, 7}), sample({5}, 1), 1.25});
  EXPECT_EQ(count(code, "fused {"), 1U) << code;
  EXPECT_EQ(count(code, "aten"), 0U) << code;
}

TEST(Fusion, ASumEndsARegionForItsReaders) {
  const std::string code = expect_tiers_agree(
      "fn f(x) { e = exp(x) return (div(e, sum.dim_IntList(e, (1,), true)),) }", {sample({4, 9})});
  EXPECT_EQ(count(code, "fused {"), 2U) << code;
}

TEST(Fusion, SmallRegionsThatReadOneTensorAreOneKernel) {
  const std::string program =
      "fn f(x) { return (sin(x), exp(select.int(stack((x, x)), 0, 1)), cos(x)) }";
  EXPECT_EQ(count(expect_tiers_agree(program, {sample({8})}), "fused {sin cos}"), 1U);
  EXPECT_EQ(count(expect_tiers_agree(program, {sample({2000})}), "fused {sin cos}"), 0U);
}

TEST(KernelRowBlocks, RowsAndTheirSumsAreOneKernel) {
  const std::string code = expect_tiers_agree(R"(
    fn f(x, w) {
      h = tanh(mm(x, t(w)))
      d = mul(h, sum.dim_IntList(x, (1,), true))
      return (d, mean.dim(d, (0,)), accumulate(mm(t(x), h), mm(t(d), x)))
    })",
                                              {sample({1301, 24}).mul(0.01), sample({24, 24}, 1)});
  EXPECT_EQ(count(code, "fused {"), 1U) << code;
}

TEST(KernelRowBlocks, ASumOverRowsEndsTheRowBlocksForItsReaders) {
  const std::string code = expect_tiers_agree(R"(
    fn f(x, w) {
      h = tanh(mm(x, w))
      return (mm(sub(h, mean.dim(h, (0,))), w),)
    })",
                                              {sample({4000, 24}).mul(0.01), sample({24, 24}, 1)});
  EXPECT_EQ(count(code, "fused {mm; tanh mean.dim}") + count(code, "fused {sub; mm}"), 2U) << code;
}

TEST(Fusion, NegationsThatMoveChangeNoBit) {
  const at::Tensor x = tensor({0.0, -0.0, 0.0, -0.0, 1.5, -3, 1e300});
  const at::Tensor y = tensor({0.0, 0.0, -0.0, -0.0, 1.5, 0.7, -1e300});
  for (const std::string call :
       {"add(neg(x), y)", "add(x, neg(y))", "add(neg(x), neg(y))", "sub(neg(x), neg(y))",
        "sub(neg(x), y)", "mul(neg(x), 0)", "mul(neg(x), neg(y))", "add(mul(y, neg(x)), y)",
        "div(neg(x), 4)", "div(x, neg(exp(y)))", "rsub.Scalar(neg(x), 0)", "add(neg(x), 0)"}) {
    const std::string program = "fn f(x, y) { return " + call + " }";
    const at::Tensor want = run(program, {x, y}, vm::Tier::Aten).toTensor();
    const at::Tensor got = run(program, {x, y}, vm::Tier::Fused).toTensor();
    EXPECT_TRUE(got.allclose(want, 1e-15, 0) && got.signbit().equal(want.signbit())) << call;
  }
}

TEST(Fusion, AViewOfARegionsOwnResultIsReadAfterIt) {
  expect_tiers_agree("fn f(x) { e = exp(x) return (sub(e, t(e)), view(t(e), (16,))) }",
                     {sample({4, 4})});
}

TEST(Fusion, EveryFormulaMatchesAtenAtItsEdges) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const at::Tensor x =
      tensor({-30, -2, -1, -0.3, 0, 0.3, 1, 2, 30, kInfinity, -kInfinity, std::nan("")});
  for (const std::string call : {"add(x, y, 2)",
                                 "sub(x, y, 2)",
                                 "rsub.Scalar(x, 1, 3)",
                                 "div(y, x)",
                                 "maximum(x, y)",
                                 "minimum(x, y)",
                                 "clamp(x, -1, 1)",
                                 "clamp(x, none, 1)",
                                 "clamp_min(x, 0)",
                                 "hardtanh(x)",
                                 "pow.Tensor_Scalar(x, 0)",
                                 "pow.Tensor_Scalar(x, 3)",
                                 "pow.Tensor_Scalar(x, 0.5)",
                                 "pow.Tensor_Scalar(x, -0.5)",
                                 "pow.Tensor_Scalar(x, -2)",
                                 "pow.Tensor_Scalar(x, 1.7)",
                                 "pow.Scalar(2, x)",
                                 "pow.Tensor_Tensor(y, x)",
                                 "addcmul(y, x, y, 2)",
                                 "addcdiv(y, x, y, 2)",
                                 "lerp.Tensor(y, sin(y), x)",
                                 "sign(x)",
                                 "floor(x)",
                                 "expm1(x)",
                                 "log1p(x)",
                                 "erf(x)",
                                 "isnan(x)",
                                 "ge.Scalar(x, 0)",
                                 "ne.Tensor(x, x)",
                                 "logical_or(x, lt.Scalar(y, 1))",
                                 "logical_not(x)",
                                 "masked_fill.Scalar(x, gt.Scalar(y, 1), 7)",
                                 "_to_copy(x, f64)",
                                 "relu(x)",
                                 "threshold_backward(y, x, 0)",
                                 "leaky_relu(x)",
                                 "leaky_relu_backward(y, x, 0.2, false)",
                                 "tanh_backward(y, x)",
                                 "sigmoid_backward(y, x)",
                                 "mse_loss_backward(sum(y), x, y, 1)",
                                 "gelu(a)",
                                 "gelu(a, \"tanh\")",
                                 "gelu_backward(y, a)",
                                 "gelu_backward(y, a, \"tanh\")",
                                 "silu(x)",
                                 "silu_backward(y, x)",
                                 "softplus(x, 2, 5)",
                                 "softplus_backward(y, x, 2, 5)",
                                 "elu(x, 2, 3, 0.5)",
                                 "elu_backward(y, 2, 3, 0.5, false, x)",
                                 "elu_backward(y, 2, 3, 0.5, true, x)",
                                 "hardtanh_backward(y, a, -1, 1)"}) {
    for (const DType dtype : {DType::Float, DType::Double}) {
      const std::string code = expect_tiers_agree(
          "fn f(x, a, y) { return (" + call + ",) }",
          {x.to(dtype), x.nan_to_num(0, 5, -5).to(dtype), sample({12}).to(dtype)});
      EXPECT_EQ(count(code, "aten"), 0U) << call;
    }
  }
}

TEST(Lowering, ProductsAndRowsReadViewsInPlace) {
  const std::string code = expect_tiers_agree(R"(
    fn f(x, w, b) {
      h = addmm(b, slice(x, 0, 1), t(w))
      return (_log_softmax(getitem(native_layer_norm(h, (4,), b, none, 1e-05), 0), -1, false), mv(t(w), b))
    })",
                                              {sample({6, 3}), sample({4, 3}, 1), sample({4}, 2)});
  EXPECT_EQ(count(code, "aten") + count(code, "view"), 0U) << code;
}

TEST(Lowering, AProductAddsItsOwnBias) {
  const std::string code = expect_tiers_agree(
      "fn f(x, w, b) { return (add(mm(x, w), b), add(t(x), mm(w, t(x))), add(mm(w, w), w)) }",
      {sample({5, 3}), sample({3, 3}, 1), sample({3}, 2)});
  EXPECT_EQ(count(code, "fused {mm add}"), 2U) << code;
}

TEST(Lowering, SmallConcatsAreKernels) {
  const std::string code = expect_tiers_agree(R"(
    fn f(x, y) {
      return (cat((x, t(y), x), 1), stack((t(y), x), -1), select_backward(x, (2, 4, 3), 1, -1),
              slice_backward(y, (8, 2), 0, 1, 8, 3))
    })",
                                              {sample({2, 3}), sample({3, 2}, 1)});
  EXPECT_EQ(count(code, "aten"), 0U) << code;
}

TEST(Lowering, ExtremesMatchAtenWithAndWithoutANan) {
  for (const Ints& sizes : {Ints{2, 3, 5}, Ints{3, 19, 37}, Ints{1, 1, 16}}) {
    for (const DType dtype : {DType::Float, DType::Double}) {
      const at::Tensor x = sample(sizes).to(dtype);
      const at::Tensor spoilt = x.clone();
      spoilt.view(-1)[7] = std::nan("");
      for (const at::Tensor& input : {x, spoilt}) {
        const std::string code = expect_tiers_agree(
            "fn f(x) { return (max(x), min(x), amax(x, (1,)), amin(x, (2,), true), amax(x, (0, "
            "1))) }",
            {input});
        EXPECT_EQ(count(code, "aten"), 0U) << code;
      }
    }
  }
}

TEST(Memory, ValuesThatOnlyKernelsSeeShareTheWorkspace) {
  const vm::Executable chain =
      compile("fn f(x) { return mm(mm(mm(mm(mm(x, x), x), x), x), x) }", {sample({8, 8})});
  EXPECT_EQ(chain.bytecode().workspace_bytes, 2 * 8 * 8 * 8);
}

TEST(Memory, AKernelOverwritesOnlyWhatNothingElseHolds) {
  const vm::Executable sine = compile("fn f(x) { return sin(x) }", {sample({300})});
  at::Tensor x = sample({300});
  const void* memory = x.data_ptr();
  EXPECT_NE(sine.run({x}).toTensor().data_ptr(), memory);
  EXPECT_NE(sine.run({x.alias()}).toTensor().data_ptr(), memory);
  std::vector<IValue> only_owner;
  only_owner.emplace_back(std::move(x));
  const IValue result = sine.run(std::move(only_owner));
  EXPECT_EQ(result.toTensor().data_ptr(), memory);
  EXPECT_TRUE(close(result, sample({300}).sin()));
}

TEST(Conform, AnUnexpectedLayoutIsCopiedAndAnUnexpectedSizeRaises) {
  const vm::Executable sine = compile("fn f(x) { return sin(x) }", {sample({3, 3})});
  const at::Tensor x = sample({3, 3});
  EXPECT_TRUE(close(sine.run({x.t()}), x.t().sin()));
  EXPECT_TRUE(close(sine.run({x._neg_view()}), x.neg().sin()));
  EXPECT_THROW(sine.run({sample({2, 3})}), c10::Error);
}

TEST(Errors, NameTheUsersLineAndLeaveTheProgramUsable) {
  const vm::Executable pick = compile(
      "fn f(x, i) { y = select.int(x, 0, i) at \"model.py\" 3 return y }", {sample({2}), 0});
  EXPECT_EQ(
      count(message_of<c10::IndexError>([&] { pick.run({sample({2}), 5}); }), "at model.py:3"), 1U);
  EXPECT_TRUE(close(pick.run({sample({2}), 1}), sample({2})[1]));
}

TEST(Calls, TakeNoNativeStackAndHaveALimit) {
  const auto depth = [](int64_t n) {
    const char* program = R"(
      fn main(n) { return getitem(invoke(down, n), 0) }
      fn down(n) {
        fn more() { return (num.add(getitem(invoke(down, num.sub(n, 1)), 0), 1),) }
        fn done() { return (0,) }
        return (getitem(branch(num.ne(n, 0), more, done), 0),)
      })";
    return run(program, {n}).toInt();
  };
  EXPECT_EQ(depth(100'000), 100'000);
  EXPECT_THROW(depth(-1), vm::RecursionError);
}

TEST(Calls, SwitchLayerChecksItsIndex) {
  const char* program = R"(
    fn f(n) { fn a() { return (10,) }  fn b() { return (11,) }
              return getitem(switch_layer(n, a, b), 0) })";
  EXPECT_EQ(run(program, {1}).toInt(), 11);
  EXPECT_THROW(run(program, {2}), c10::IndexError);
}

TEST(Numbers, FollowPython) {
  const auto compute = [](const char* name, const Value& a, const Value& b) {
    return number_function(name).evaluate(std::array{a, b}).str();
  };
  EXPECT_EQ(compute("num.floordiv", -7, 2), "-4");
  EXPECT_EQ(compute("num.mod", 7, -2), "-1");
  EXPECT_EQ(compute("num.mod", -7.5, 2), "0.5");
  EXPECT_EQ(compute("num.div", 1, 2), "0.5");
  EXPECT_EQ(compute("num.pow", 2, -1), "0.5");
  EXPECT_EQ(compute("num.pow", -3, 3), "-27");
  EXPECT_EQ(compute("num.add", true, true), "2");
  EXPECT_EQ(compute("num.and", true, false), "false");
  EXPECT_THROW(compute("num.mod", 1, 0), ZeroDivisionError);
  EXPECT_THROW(compute("num.pow", 2, 64), std::overflow_error);
}

}  // namespace
}  // namespace anf::testing
