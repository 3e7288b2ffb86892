// Programs with closures, branches, loops and recursion, against finite differences.
#include "../support.h"

namespace anf::testing {
namespace {

// `body` computes y from x, w and n. This gives the derivative of sum(y) along the direction (u,
// v).
std::string with_derivatives(const std::string& body, int order) {
  std::string text = "fn main(x, w, n, u, v) {" + body + " d0 = sum(y)\n";
  for (int k = 1; k <= order; ++k) {
    const std::string g = "g" + std::to_string(k);
    text += g + " = grad((d" + std::to_string(k - 1) + ",), (x, w), (none,))\n d" +
            std::to_string(k) + " = add(sum(mul(getitem(" + g + ", 0), u)), sum(mul(getitem(" + g +
            ", 1), v)))\n";
  }
  return text + "return d" + std::to_string(order) + "}";
}

void check_to_third_order(const std::string& body, const std::vector<int64_t>& ns) {
  constexpr double kStep = 1e-5;
  const at::Tensor u = sample({3}, 2).sub(1);
  const at::Tensor v = sample({3}, 3).sub(1);
  const auto at_step = [&](double t, int64_t n) -> std::vector<IValue> {
    return {sample({3}, 0).add(u, t), sample({3}, 1).add(v, t), n, u, v};
  };
  std::vector<vm::Executable> orders;
  for (int k = 0; k <= 3; ++k) orders.push_back(compile(with_derivatives(body, k), at_step(0, 0)));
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

TEST(K, AFunctionThatIsCalledTwiceAddsToItsCaptureTwice) {
  const auto gradients = vm::unpack_tuple(run(R"(
    fn main(x, w) {
      fn g(v) { return (mul(v, w),) }
      y = getitem(invoke(g, getitem(invoke(g, x), 0)), 0)
      g2 = grad((y,), (x, w), (none,))
      return (getitem(g2, 0), getitem(g2, 1))
    })",
                                              {tensor({2}), tensor({3})}));
  EXPECT_TRUE(close(gradients[0], tensor({9})));
  EXPECT_TRUE(close(gradients[1], tensor({12})));
}

TEST(K, BranchesWithDifferentCaptures) {
  check_to_third_order(R"(
    h = exp(w)
    fn left() { return (sin(mul(x, h)),) }
    fn right() { return (cos(x),) }
    y = mul(getitem(branch(num.lt(0, n), left, right), 0), mul(x, w)))",
                       {0, 1});
}

TEST(K, ALoopWithACapturedWeight) {
  check_to_third_order(R"(
    fn body(go, i, h) { j = num.add(i, 1) return (num.lt(j, n), j, sin(mul(h, w))) }
    y = exp(mul(getitem(loop(body, num.lt(0, n), 0, x), 2), w)))",
                       {0, 1, 4});
}

TEST(K, NestedLoopsWhoseCarriesChangePlaces) {
  check_to_third_order(R"(
    fn outer(go, i, a, b) {
      fn inner(more, j, h) { return (num.lt(j, i), num.add(j, 1), sin(add(h, b))) }
      next = num.add(i, 1)
      return (num.lt(next, n), next, mul(getitem(loop(inner, true, 0, a), 2), w), a)
    }
    y = cos(getitem(loop(outer, true, 0, x, w), 2)))",
                       {1, 3});
}

TEST(K, TreeRecursion) {
  check_to_third_order(R"(
    fn tree(k) {
      fn leaf() { return (sin(mul(x, w)),) }
      fn join() {
        left = getitem(invoke(tree, num.sub(k, 1)), 0)
        return (tanh(add(mul(left, w), getitem(invoke(tree, num.sub(k, 2)), 0))),)
      }
      return (getitem(branch(num.le(k, 0), leaf, join), 0),)
    }
    y = getitem(invoke(tree, n), 0))",
                       {0, 3});
}

// Each trip wraps the last closure in a new one, so the closures outlive the trips that made them.
TEST(K, ClosuresBuiltInALoop) {
  check_to_third_order(R"(
    fn build(go, i, f, scale) {
      j = num.add(i, 1)
      return (num.lt(j, n), j, closure(1, f, scale), cos(scale))
    }
    fn call(f, a) {
      fn innermost() { return (exp(mul(a, w)),) }
      fn wrapped() {
        inner: list = env_get(f, 1)
        scale: f64[3] = env_get(f, 2)
        return (sin(mul(getitem(invoke(call, inner, a), 0), scale)),)
      }
      code: int = env_get(f, 0)
      return (getitem(switch_layer(code, innermost, wrapped), 0),)
    }
    built = getitem(loop(build, num.lt(0, n), 0, closure(0), w), 2)
    y = mul(getitem(invoke(call, built, x), 0), getitem(invoke(call, built, w), 0)))",
                       {0, 3});
}

TEST(K, SwitchLayerAddsToASharedCaptureOnce) {
  check_to_third_order(R"(
    fn a(h) { return (exp(mul(h, w)),) }
    fn b(h) { return (sin(add(mul(h, w), w)),) }
    fn c(h) { return (tanh(h),) }
    y = mul(getitem(switch_layer(n, a, b, c, x), 0), w))",
                       {0, 1, 2});
}

TEST(K, AGradientInsideALoop) {
  check_to_third_order(R"(
    fn descend(go, i, p) {
      slope = getitem(grad((sum(sin(mul(p, w))),), (p,), (none,)), 0)
      return (num.lt(i, n), num.add(i, 1), sub(p, slope, 0.1))
    }
    y = exp(getitem(loop(descend, true, 0, x), 2)))",
                       {2});
}

TEST(K, ACarryWhoseSizeChanges) {
  check_to_third_order(R"(
    fn body(go, i, h) { return (num.lt(i, n), num.add(i, 1), mul(sin(slice(h, 0, 1)), sum(w))) }
    y = exp(getitem(loop(body, true, 0, x), 2)))",
                       {0, 1});
}

TEST(K, AnUntakenBranchSendsNoZeroThroughASingularity) {
  const char* program = R"(
    fn f(x, n) {
      root = sqrt(x)
      fn use() { return (root,) }
      fn ignore() { return (x,) }
      return getitem(grad((getitem(branch(n, use, ignore), 0),), (x,), (none,)), 0)
    })";
  EXPECT_TRUE(close(run(program, {tensor({0, 4}), false}), tensor({1, 1})));
  EXPECT_TRUE(close(run(program, {tensor({1, 4}), true}), tensor({0.5, 0.25})));
}

TEST(K, ARealInputKeepsTheRealPart) {
  const at::Tensor x = sample({3});
  const at::Tensor z = sample({3}, 1).mul(c10::complex<double>(3, 4));
  const char* program = "fn f(x, z) { return getitem(grad((abs(mul(x, z)),), (x,), (none,)), 0) }";
  EXPECT_TRUE(close(run(program, {x, z}), z.abs()));
}

TEST(K, ALongChainOfClosuresIsFreedWithoutNativeRecursion) {
  const char* program = R"(
    fn f(x, n) {
      fn build(go, i, f) { return (num.lt(i, n), num.add(i, 1), closure(1, f, x)) }
      last: f64[1] = env_get(getitem(loop(build, true, 0, closure(0)), 2), 2)
      return getitem(grad((mul(last, x),), (x,), (none,)), 0)
    })";
  EXPECT_TRUE(close(run(program, {tensor({2}), 100'000}), tensor({4})));
}

}  // namespace
}  // namespace anf::testing
