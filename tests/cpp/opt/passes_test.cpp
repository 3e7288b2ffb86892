// Each pass, as a program before and after.
#include <array>

#include "../text.h"
#include "ir/print.h"
#include "opt/passes.h"
#include "opt/rewrite.h"

namespace anf::testing {
namespace {

void expect_rewrite(Rewrite rule, const std::string& before, const std::string& after) {
  Module module(probing_host());
  Graph* graph = read(before, module);
  while (rewrite(graph, std::array{rule})) {
  }
  expect_ir(graph, after);
}

void expect_kept(Rewrite rule, const std::string& program) {
  expect_rewrite(rule, program, program);
}

template <typename Pass>
void expect_pass(Pass pass, const std::string& before, const std::string& after) {
  Module module(probing_host());
  Graph* graph = read(before, module);
  pass(graph);
  expect_ir(graph, after);
}

TEST(Driver, FoldsNumbersAndKnownSizes) {
  expect_rewrite(remove_zeros,
                 "fn f(x: f64[6, ?]) { return (num.floordiv(num.neg(size(x, 0)), 4), size(x, 1)) }",
                 "fn f(x) { return (-2, size(x, 1)) }");
}

TEST(Driver, LeavesAFailingConstantForRunTime) {
  expect_kept(remove_zeros, "fn f() { return num.div(1, 0) }");
}

TEST(Inline, CopiesClosuresWithTheirOwner) {
  expect_rewrite(inline_calls, R"(
    fn f(a, b) { return (make(a), make(b)) }
    fn make(s) { fn scale(v) { return mul(v, s) }  return scale })",
                 R"(
    fn f(a, b) {
      fn first(v) { return mul(v, a) }
      fn second(v) { return mul(v, b) }
      return (first, second)
    })");
}

TEST(Inline, FoldsPartialAndKeepsRecursion) {
  expect_rewrite(inline_calls, "fn f(a, b) { return partial(partial(sub, a))(b) }",
                 "fn f(a, b) { return sub(a, b) }");
  expect_kept(inline_calls, "fn f(x) { return g(x) }  fn g(x) { return sin(g(x)) }");
}

TEST(Reductions, BecomeTheirFormulas) {
  expect_rewrite(split_reductions, "fn f(x: f32[2, 3]) { return logsumexp(x, (1,), true) }", R"(
    fn f(x) {
      m = amax(x, (1,), true)
      shift = masked_fill.Scalar(m, eq.Scalar(abs(m), inf), 0)
      return view(add(log(sum.dim_IntList(exp(sub(x, shift)), (1,), true)), shift), (2, 1))
    })");
  expect_kept(split_reductions, "fn f(x: f32[?, 3]) { return logsumexp(x, (1,)) }");
}

TEST(Branches, KnownChoicesFold) {
  expect_rewrite(
      fold_branches,
      "fn f(a, b, c) { return (switch(false, a, b), switch(c, a, a), switch_layer(-1, b)) }",
      "fn f(a, b, c) { return (b, a, switch_layer(-1, b)) }");
  expect_rewrite(fold_branches, "fn f(a, b) { return switch_layer(-1, (a, b)) }",
                 "fn f(a, b) { return b }");
}

TEST(Tuples, ReadsCancelAgainstWrites) {
  expect_rewrite(remove_tuples, "fn f(a, b, t) { return getitem(after((a, b), t), 1) }",
                 "fn f(a, b, t) { return after(b, t) }");
  expect_rewrite(remove_tuples,
                 "fn f(a: f64[2], b: f64[2]) { return accumulate(place(0, a, 2), (b, b)) }",
                 "fn f(a, b) { return (accumulate(a, b), b) }");
}

TEST(Envs, ReadsCancelAgainstWritesAndPassThroughSums) {
  expect_rewrite(remove_envs,
                 "fn f(e, a, b) { return env_get(env_set(env_set(e, 0, a), 1, b), 0) }",
                 "fn f(e, a, b) { return a }");
  expect_rewrite(
      remove_envs,
      "fn f(e, a) { return env_get(accumulate(env_set(zero, 0, a), env_set(e, 1, a)), 0) }",
      "fn f(e, a) { return accumulate(a, env_get(e, 0)) }");
}

TEST(Zeros, AbsorbOperatorsAndLeaveSums) {
  expect_rewrite(
      remove_zeros,
      "fn f(a: f64[2], b: f64[2]) { return accumulate(mul(sqrt(zero), b), accumulate(a, b)) }",
      "fn f(a, b) { return add(a, b) }");
  expect_rewrite(remove_zeros,
                 "fn f(a: f64[2], b: f64[2]) { return (materialize(a, b), materialize(zero, b)) }",
                 "fn f(a, b) { return (a, b) }");
  expect_kept(remove_zeros,
              "fn f(a: f64[2]?, b: f64[2]) { return materialize(accumulate(a, a), b) }");
}

TEST(Algebra, DropsWhatChangesNothing) {
  expect_rewrite(simplify_algebra,
                 "fn f(x: f64[2, 3]) { return view(view(t(t(clone(neg(neg(mul(sin(x), 1.0)))))), "
                 "(6,)), (2, 3)) }",
                 "fn f(x) { return sin(x) }");
  expect_rewrite(simplify_algebra, "fn f(x: f32[2]) { return ones_like(exp(x)) }",
                 "fn f(x) { return full((2,), 1, f32, none, @cpu) }");
}

TEST(Algebra, KeepsWhatOnlyLooksIdle) {
  expect_kept(simplify_algebra, "fn f(x: i64[2]) { return mul(neg(x), 1.0) }");
  expect_kept(simplify_algebra, "fn f(x: f64[2]) { return sin(clone(x)) }");
  expect_kept(simplify_algebra, "fn f(x: f64[2, 2]<0, 0>) { return t(x) }");
  expect_kept(simplify_algebra, "fn f(x: f64[2, 3]) { pin y = t(x) return t(y) }");
}

TEST(Cse, MergesPureCallsOnly) {
  expect_pass(merge_common, "fn f(x) { return add(cos(sin(x)), cos(sin(x))) }",
              "fn f(x) { y = cos(sin(x)) return add(y, y) }");
  for (const char* kept : {"fn f(x) { return add(rand_like(x; token), rand_like(x; token)) }",
                           "fn f(x) { pin y = sin(x) return add(y, sin(x)) }",
                           "fn f(x) { return add(mul(x, 0.0), mul(x, -0.0)) }"}) {
    expect_pass(merge_common, kept, kept);
  }
}

TEST(DeadCode, ALoopLosesACarryThatNothingReads) {
  expect_pass(remove_dead_parameters, R"(
    fn f(x, n) {
      fn loop(h, unread) {
        fn more() { return loop(sin(h), add(unread, h)) }
        fn done() { return h }
        return switch(n, more, done)()
      }
      return loop(x, cos(x))
    })",
              R"(
    fn f(x, n) {
      fn loop(h) {
        fn more() { return loop(sin(h)) }
        fn done() { return h }
        return switch(n, more, done)()
      }
      return loop(x)
    })");
}

TEST(Pin, CoversResultsTheirBasesAndGradientTargets) {
  const Typed program(
      "fn f(x: f64[2, 2]) { a = sin(x) b = cos(a) c = exp(b) return (t(c), grad((c,), (a,), "
      "(none,))) }");
  pin_observed(program.graph);
  expect_ir(program.graph,
            "fn f(x) { pin a = sin(x) b = cos(a) pin c = exp(b) pin d = t(c) return (d, grad((c,), "
            "(a,), (none,))) }");
}

TEST(Finalize, ErasesGradientMarks) {
  expect_pass(
      finalize,
      "fn f(x, y) { pin a = attach(detach(x), y) return getitem(with_rule(f, (a,), (y,), ()), 0) }",
      "fn f(x, y) { return x }");
}

TEST(Specialize, TurnsPartialIntoAClosure) {
  const Typed program("fn f(x: f64[2], n: int) { return switch(n, partial(mul, x), sin)(x) }");
  expect_ir(program.graph, R"(
    fn f(x, n) { fn bound(v) { return mul(x, v) }  return switch(n, bound, sine)(x) }
    fn sine(v) { return sin(v) })");
}

TEST(Specialize, ALoopsTypesCoverEveryTrip) {
  const Typed program(R"(
    fn f(x: f32[5, 2], n: int) {
      fn loop(i, h) {
        fn more() { return loop(num.add(i, 1), slice(h, 0, 1)) }
        fn done() { return (h, i) }
        return switch(num.lt(i, n), more, done)()
      }
      return loop(0, x)
    })");
  EXPECT_EQ(program.graph->output->type.str(), "(f32[?, 2], int)");
}

}  // namespace
}  // namespace anf::testing
