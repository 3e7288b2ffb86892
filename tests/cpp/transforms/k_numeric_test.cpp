// Programs with closures, branches, loops and recursion, against finite differences.
#include "../support.h"

namespace anf::testing {
namespace {

// dK is the Kth derivative of sum(f(x, w, n)) along the direction (u, v).
std::string with_derivatives(const std::string& program, int order) {
  std::string text;
  for (int k = order; k > 0; --k) {
    text += "fn d" + std::to_string(k) + "(x, w, n, u, v) { g = $grad_all(d" +
            std::to_string(k - 1) +
            ", (), x, w, n, u, v)\n return add(sum(mul(getitem(g, 0), u)), sum(mul(getitem(g, 1), "
            "v))) }\n";
  }
  return text + "fn d0(x, w, n, u, v) { return sum(f(x, w, n)) }\n" + program;
}

void check_to_third_order(const std::string& program, const std::vector<int64_t>& ns = {0}) {
  constexpr double kStep = 1e-5;
  const at::Tensor u = sample({3}, 2).sub(1);
  const at::Tensor v = sample({3}, 3).sub(1);
  const auto at_step = [&](double t, int64_t n) -> std::vector<IValue> {
    return {sample({3}, 0).add(u, t), sample({3}, 1).add(v, t), n, u, v};
  };
  std::vector<vm::Executable> orders;
  for (int k = 0; k <= 3; ++k)
    orders.push_back(compile(with_derivatives(program, k), at_step(0, 0)));
  for (const int64_t n : ns) {
    for (int k = 1; k <= 3; ++k) {
      const auto lower = [&](double t) { return orders[k - 1].run(at_step(t, n)).toTensor(); };
      const at::Tensor slope = lower(kStep).sub(lower(-kStep)).div(2 * kStep);
      EXPECT_GT(slope.abs().item<double>(), 1e-6) << "the program is too flat to test order " << k;
      EXPECT_TRUE(close(orders[k].run(at_step(0, n)), slope, 1e-6))
          << "order " << k << ", n = " << n;
    }
  }
}

TEST(K, GivesTheWorkedExample) {
  const auto gradients = vm::unpack_tuple(run(R"(
    fn main(x, w) { return $grad_all(f, (), x, w) }
    fn f(x, w) { fn g(v) { return mul(v, w) }  return g(g(x)) })",
                                              {tensor({2}), tensor({3})}));
  EXPECT_TRUE(close(gradients[0], tensor({9})));
  EXPECT_TRUE(close(gradients[1], tensor({12})));
}

TEST(K, BranchesWithDifferentCaptures) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      h = exp(w)
      fn left() { return sin(mul(x, h)) }
      fn right() { return cos(x) }
      return mul(switch(n, left, right)(), x)
    })",
                       {0, 1});
}

TEST(K, ABranchOnATensor) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      fn big() { return tanh(mul(x, w)) }
      fn small() { return exp(div(x, w)) }
      return switch(gt.Scalar(sum(x), n), big, small)()
    })",
                       {0, 100});
}

TEST(K, ALoopWithACapturedWeight) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      fn loop(i, h) {
        fn body() { return loop(num.add(i, 1), sin(mul(h, w))) }
        fn done() { return exp(h) }
        return switch(num.lt(i, n), body, done)()
      }
      return loop(0, x)
    })",
                       {0, 1, 4});
}

TEST(K, NestedLoopsWithATupleCarry) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      fn outer(i, state) {
        fn inner(j, h) {
          fn step() { return inner(num.add(j, 1), sin(add(h, getitem(state, 1)))) }
          fn next() { return outer(num.add(i, 1), (mul(h, w), getitem(state, 0))) }
          return switch(num.le(j, i), step, next)()
        }
        fn enter() { return inner(0, getitem(state, 0)) }
        fn done() { return cos(getitem(state, 0)) }
        return switch(num.lt(i, n), enter, done)()
      }
      return outer(0, (x, w))
    })",
                       {0, 3});
}

TEST(K, TreeRecursion) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      fn tree(k) {
        fn leaf() { return sin(x) }
        fn join() { return tanh(add(mul(tree(num.sub(k, 1)), w), tree(num.sub(k, 2)))) }
        return switch(num.le(k, 0), leaf, join)()
      }
      return tree(n)
    })",
                       {0, 3});
}

TEST(K, MutualRecursion) {
  check_to_third_order(R"(
    fn f(x, w, n) { return even(x, w, n) }
    fn even(x, w, n) {
      fn more() { return odd(sin(x), w, num.sub(n, 1)) }
      fn done() { return exp(x) }
      return switch(n, more, done)()
    }
    fn odd(x, w, n) {
      fn more() { return mul(even(x, cos(w), num.sub(n, 1)), w) }
      fn done() { return div(x, w) }
      return switch(n, more, done)()
    })",
                       {0, 3, 4});
}

// Each trip wraps the last closure in a new one, so the closures outlive the calls that made them.
TEST(K, ClosuresBuiltInALoop) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      fn build(k, g, scale) {
        fn wrapped(v) { return sin(mul(g(v), scale)) }
        fn more() { return build(num.sub(k, 1), wrapped, cos(scale)) }
        fn done() { return g }
        return switch(k, more, done)()
      }
      g = build(n, exp, w)
      return mul(g(x), g(w))
    })",
                       {0, 3});
}

TEST(K, ACaptureUsedOnlyByAMentionedClosure) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      h = sin(w)
      fn scale(v) { return mul(v, h) }
      fn shift(v) { return add(v, h) }
      fn repeat(k, v) {
        fn more() { return repeat(num.sub(k, 1), cos(switch(num.mod(k, 2), scale, shift)(v))) }
        fn done() { return exp(v) }
        return switch(k, more, done)()
      }
      return repeat(n, x)
    })",
                       {3});
}

TEST(K, SwitchLayerCreditsASharedCaptureOnce) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      fn a(v) { return exp(mul(v, w)) }
      fn b(v) { return sin(add(mul(v, w), w)) }
      return switch_layer(n, (a, b, tanh, a))(x)
    })",
                       {0, 1, 2, -1});
}

TEST(K, BoundArgumentsOfPartial) {
  check_to_third_order(R"(
    fn f(x, w, n) { return sin(switch(n, partial(g, w, exp(x)), partial(mul, w))(x)) }
    fn g(a, b, c) { return div(mul(a, c), b) })",
                       {0, 1});
}

TEST(K, AGradientInsideALoop) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      fn loss(p) { return sum(sin(mul(p, w))) }
      fn descend(k, p) {
        fn more() { return descend(num.sub(k, 1), sub(p, $grad(loss, (), p), 0.1)) }
        fn done() { return exp(p) }
        return switch(k, more, done)()
      }
      return descend(n, x)
    })",
                       {2});
}

TEST(K, ACarryWhoseSizeChanges) {
  check_to_third_order(R"(
    fn f(x, w, n) {
      fn loop(k, h) {
        fn more() { return loop(num.sub(k, 1), mul(sin(slice(h, 0, 1)), sum(w))) }
        fn done() { return exp(h) }
        return switch(k, more, done)()
      }
      return loop(n, x)
    })",
                       {0, 2});
}

TEST(K, NestedGradientsDoNotConfuseTheirVariables) {
  EXPECT_TRUE(close(run(R"(
    fn main(x) { return $grad(outer, (), x) }
    fn outer(a) { fn inner(b) { return add(a, b) }  return mul(a, $grad(inner, (), a)) })",
                        {tensor({3})}),
                    tensor({1})));
}

TEST(K, AnUntakenBranchSendsNoZeroThroughASingularity) {
  const char* program = R"(
    fn main(x, n) { return $grad(f, (), x, n) }
    fn f(x, n) {
      root = sqrt(x)
      fn use() { return root }
      fn ignore() { return x }
      return switch(n, use, ignore)()
    })";
  EXPECT_TRUE(close(run(program, {tensor({0, 4}), 0}), tensor({1, 1})));
  EXPECT_TRUE(close(run(program, {tensor({1, 4}), 1}), tensor({0.5, 0.25})));
}

TEST(K, ARealInputKeepsTheRealPart) {
  const at::Tensor x = sample({3});
  const at::Tensor z = sample({3}, 1).mul(c10::complex<double>(3, 4));
  const IValue gradient = run(R"(
    fn main(x, z) { return $grad(f, (), x, z) }
    fn f(x, z) { return abs(mul(x, z)) })",
                              {x, z});
  EXPECT_TRUE(close(gradient, z.abs()));
}

TEST(GradOperation, FlagsChooseInputsWeightsAndDout) {
  const at::Tensor x = sample({2}, 0);
  const at::Tensor w = sample({2}, 1);
  const at::Tensor y = sample({2}, 2);
  const auto results = vm::unpack_tuple(run(R"(
    fn main(x, w, y) {
      fn f(a, unused) { return mul(a, w) }
      both = $grad_both(f, (w, y), x, y)
      return (getitem(getitem(both, 0), 0), getitem(getitem(both, 0), 1), getitem(getitem(both, 1), 0),
              getitem($grad_weights(f, (y,), x, y), 0), getitem($vjp(f, (), x, x, y), 0))
    })",
                                            {x, w, y}));
  EXPECT_TRUE(close(results[0], w));
  EXPECT_TRUE(close(results[1], tensor({0, 0})));
  EXPECT_TRUE(close(results[2], x));
  EXPECT_TRUE(close(results[3], tensor({0, 0})));
  EXPECT_TRUE(close(results[4], y.mul(w)));
}

TEST(K, ALongLoopRunsAndIsFreedWithoutNativeRecursion) {
  constexpr int64_t kTrips = 100'000;
  const at::Tensor w = tensor({0.99999});
  const IValue gradient = run(R"(
    fn main(x, w, n) { return $grad(loop, (), x, w, n) }
    fn loop(x, w, n) {
      fn more() { return loop(mul(x, w), w, num.sub(n, 1)) }
      fn done() { return x }
      return switch(n, more, done)()
    })",
                              {tensor({2}), w, kTrips});
  EXPECT_TRUE(close(gradient, w.pow(kTrips), 1e-9));
}

}  // namespace
}  // namespace anf::testing
