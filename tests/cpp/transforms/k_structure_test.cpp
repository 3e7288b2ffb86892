// What K and the registry generate.
#include "../support.h"
#include "ir/manager.h"
#include "ir/print.h"
#include "ir/verify.h"
#include "opt/passes.h"
#include "transforms/k/expand.h"
#include "transforms/k/k_transform.h"
#include "transforms/rules/registry.h"

namespace anf::testing {
namespace {

void expect_gradient(const std::string& before, const std::string& after) {
  const Typed program(before);
  differentiate(program.graph);
  expect_ir(program.graph, after);
}

TEST(Grad, APrimitivesRuleIsAppliedInPlace) {
  expect_gradient(R"(
    fn f(x: f64[3], w: f64[3], dout: f64[3]) { return grad((mul(x, w),), (x, w), (dout,)) })",
                  R"(
    fn f(x, w, dout) {
      dx = mul(dout, w)
      dw = mul(dout, x)
      return (dx, dw)
    })");
}

TEST(Grad, StoppedCallsRunForwardOnly) {
  expect_gradient(
      "fn f(x: f64[3], d: f64[3]) { return grad((mul(x, detach(sin(x))),), (x,), (d,)) }",
      "fn f(x, d) { return (mul(d, detach(sin(x))),) }");
}

TEST(Grad, ACapturesGradientComesOutOfTheEnv) {
  expect_gradient(R"(
    fn f(w: f64[3], d: f64[3]) {
      captured: f64[3] = env_get(closure(0, w), 1)
      return grad((neg(captured),), (w,), (d,))
    })",
                  "fn f(w, d) { return (neg(d),) }");
}

// The rules read a, b and c, but all three come cheaply from h.
TEST(Grad, ALoopSavesTheMinimumCut) {
  const Typed program(R"(
    fn f(x: f64[64], w: f64[64], c: bool) {
      fn body(go, h) {
        a = add(h, w)
        b = sub(h, w)
        c = mul(a, b)
        return (false, mul(c, c))
      }
      return grad((getitem(loop(body, c, x), 1),), (x,), (none,))
    })");
  differentiate(program.graph);
  const Manager manager(program.graph);
  Nodes saved;
  for (const Graph* graph : manager.graphs()) {
    for (const Node* call : manager.calls(graph)) {
      if (call->calls(Op::ListAdd)) saved.assign(call->inputs.begin() + 3, call->inputs.end());
    }
  }
  ASSERT_EQ(saved.size(), 1U);
  EXPECT_EQ(saved[0]->name, "h");
}

TEST(Grad, DrawsKeepTheirOrderAndHappenOnce) {
  const at::Tensor x = sample({4});
  const vm::Executable gradient = compile(R"(
    fn f(x) {
      a = rand_like(x; token)
      b = rand_like(x; after(token, a))
      return getitem(grad((add(mul(x, b), mul(mul(x, x), a)),), (x,), (none,)), 0)
    })",
                                          {x});
  const vm::Executable pair = compile(
      "fn main(x) { a = rand_like(x; token) return (a, rand_like(x; after(token, a))) }", {x});
  seed(7);
  const IValue got = gradient.run({x});
  seed(7);
  const auto drawn = vm::unpack_tuple(pair.run({x}));
  EXPECT_TRUE(close(got, drawn[1].toTensor().add(x.mul(drawn[0].toTensor()), 2)));
  EXPECT_EQ(count(gradient.bytecode().str(), "aten rand_like"), 2U);
}

TEST(Grad, AutogradGradFollowsIdentity) {
  const at::Tensor x = sample({3});
  const auto slope = [&](const std::string& y) {
    return vm::unpack_tuple(
        run("fn f(p) { x = sin(p) y = " + y +
                " z = mul(x, mul(y, y)) return (getitem(grad((z,), (y,), (none,)), 0),) }",
            {x}))[0];
  };
  EXPECT_TRUE(close(slope("x"), x.sin().square().mul(3)));
  EXPECT_TRUE(close(slope("mul(x, 1)"), x.sin().square().mul(2)));
  EXPECT_TRUE(close(slope("sin(p)"), x.sin().square().mul(2)));
}

TEST(Grad, AFunctionThatNeedsItsOwnGradientIsRefused) {
  const Typed program(R"(
    fn main(x: f64[], n: int) { return invoke(f, x, n) }
    fn f(x, n) {
      fn more() { return grad(invoke(f, x, num.sub(n, 1)), (x,), (none,)) }
      fn done() { return (x,) }
      return branch(num.lt(0, n), more, done)
    })");
  EXPECT_THROW(differentiate(program.graph), Unsupported);
}

TEST(Registry, EveryPrimitiveThatKEmitsHasARule) {
  for (const Op op :
       {Op::Tuple, Op::GetItem, Op::Switch, Op::Closure, Op::Place, Op::After, Op::EnvSet,
        Op::EnvGet, Op::Accumulate, Op::Materialize, Op::Callback, Op::Fail}) {
    EXPECT_TRUE(Registry::instance().covers(*primitive(op))) << primitive(op)->name;
  }
}

TEST(Registry, AMissingRuleFailsOnlyIfItsGradientIsNeeded) {
  const std::string program = R"(
    fn f(x, w, n) {
      h = _test_warn_in_autograd(x)
      fn use() { return (mul(h, w),) }
      fn ignore() { return (mul(x, w),) }
      return getitem(grad((getitem(branch(num.lt(0, n), use, ignore), 0),), (x, w), (none,)), WHICH)
    })";
  const auto gradient = [&](const char* which, int n) {
    std::string text = program;
    return run(text.replace(text.find("WHICH"), 5, which), {tensor({2}), tensor({3}), n});
  };
  EXPECT_TRUE(close(gradient("1", 1), tensor({2})));
  EXPECT_TRUE(close(gradient("0", 0), tensor({3})));
  EXPECT_EQ(count(message_of<c10::Error>([&] { gradient("0", 1); }),
                  "the derivative of _test_warn_in_autograd is not implemented"),
            1U);
}

std::string with_user_rule(const std::string& gradients) {
  return R"(
    fn f(x) {
      y = getitem(with_rule(my_rule, (tanh(detach(x)),), (x,), (x,)), 0)
      slope = getitem(grad((y,), (x,), (none,)), 0)
      return (slope, getitem(grad((slope,), (x,), (none,)), 0))
    }
    fn my_rule(x, out, dout) { return )" +
         gradients + " }";
}

TEST(Registry, AUserRuleReplacesTheDerivativeAtEveryOrder) {
  const at::Tensor x = sample({3});
  const auto results = vm::unpack_tuple(run(with_user_rule("(mul(dout, mul(x, out)),)"), {x}));
  EXPECT_TRUE(close(results[0], x.mul(x.tanh())));
  EXPECT_TRUE(close(results[1], x.tanh().add(x.square().mul(x.tanh()))));
}

TEST(Registry, CheckBpropNamesTheRule) {
  const auto problem = [](const char* gradients) {
    return message_of<Error>([&] { run(with_user_rule(gradients), {sample({3})}); });
  };
  EXPECT_EQ(count(problem("(dout, dout)"), "the rule my_rule must give 1 gradients"), 1U);
  EXPECT_EQ(count(problem("(slice(dout, 0, 1),)"),
                  "my_rule is wrong: it gives f64[2] as the gradient of f64[3]"),
            1U);
  EXPECT_EQ(count(problem("(1.0,)"), "my_rule is wrong"), 1U);
}

}  // namespace
}  // namespace anf::testing
