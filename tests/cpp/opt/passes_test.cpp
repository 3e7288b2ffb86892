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

TEST(Inline, CopiesBodiesWithTheirOwner) {
  expect_rewrite(inline_calls, R"(
    fn f(a, b) { return (rule(a), rule(b)) }
    fn rule(s) { fn body() { return (sin(s),) }  return invoke(body) })",
                 R"(
    fn f(a, b) {
      fn first() { return (sin(a),) }
      fn second() { return (sin(b),) }
      return (invoke(first), invoke(second))
    })");
}

TEST(Inline, KeepsRecursion) {
  expect_kept(inline_calls, "fn f(x) { return g(x) }  fn g(x) { return sin(g(x)) }");
}

TEST(Reductions, BecomeTheirFormulas) {
  expect_rewrite(split_reductions, "fn f(x: f32[2, 3]) { return logsumexp(x, (1,), true) }", R"(
    fn f(x) {
      m = amax(x, (1,), true)
      shift = masked_fill.Scalar(m, eq.Scalar(abs(m), inf), 0)
      return view(add(log(sum.dim_IntList(exp(sub(x, shift)), (1,), true)), shift), (2, 1))
    })");
  expect_rewrite(split_reductions, "fn f(x: f32[2, 3]) { return linalg_vector_norm(x, 2) }", R"(
    fn f(x: f32[2, 3]) {
      return view(sqrt(sum.dim_IntList(mul(x, x), (0, 1), true)), ())
    })");
  expect_kept(split_reductions, "fn f(x: f32[?, 3]) { return logsumexp(x, (1,)) }");
  expect_rewrite(split_reductions, "fn f(x: f32[2], y: f32[2]) { return mse_loss(x, y) }",
                 "fn f(x, y) { d = sub(x, y) return mean(mul(d, d)) }");
}

TEST(Reductions, DistancesAndTracesBecomeTheirFormulas) {
  expect_rewrite(split_reductions,
                 "fn f(x: f32[4, 3], y: f32[5, 3]) { return _cdist_forward(x, y, 2.0, none) }", R"(
    fn f(x, y) {
      d = sub(unsqueeze(x, -2), unsqueeze(y, -3))
      return sqrt(sum.dim_IntList(mul(d, d), (2,)))
    })");
  expect_rewrite(split_reductions, "fn f(x: f32[3, 3]) { return trace(x) }",
                 "fn f(x) { return sum(diagonal(x)) }");
}

TEST(Masks, AWriteOfOneNumberBecomesAFill) {
  expect_rewrite(fill_by_mask,
                 "fn f(x: f32[2, 3], m: b8[2, 3], v: f32[]) { return index_put(x, (m,), v) }",
                 "fn f(x, m, v) { return masked_fill.Tensor(x, m, v) }");
  expect_kept(fill_by_mask,
              "fn f(x: f32[2, 3], m: b8[2], v: f32[]) { return index_put(x, (m,), v) }");
  expect_kept(fill_by_mask,
              "fn f(x: f32[2], m: b8[2], v: f32[]) { return index_put(x, (m,), v, true) }");
}

TEST(Branches, KnownChoicesFold) {
  expect_rewrite(fold_branches, "fn f(a, b, c) { return (switch(false, a, b), switch(c, a, a)) }",
                 "fn f(a, b, c) { return (b, a) }");
}

TEST(Tuples, ReadsCancelAgainstWrites) {
  expect_rewrite(remove_tuples, "fn f(a, b, t) { return getitem(after((a, b), t), 1) }",
                 "fn f(a, b, t) { return after(b, t) }");
  expect_rewrite(remove_tuples,
                 "fn f(a: f64[2], b: f64[2]) { return accumulate(place(0, a, 2), (b, b)) }",
                 "fn f(a, b) { return (accumulate(a, b), b) }");
}

TEST(Envs, ReadsCancelAgainstWritesAndSumsBecomeWrites) {
  expect_rewrite(remove_envs,
                 "fn f(e, a, b) { return env_get(env_set(env_set(e, 0, a), 1, b), 0) }",
                 "fn f(e, a, b) { return accumulate(env_get(e, 0), a) }");
  expect_rewrite(remove_envs, "fn f(e, a) { return accumulate(env_set(zero, 2, a), e) }",
                 "fn f(e, a) { return env_set(e, 2, a) }");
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

TEST(Algebra, MultipliesMasksByLogic) {
  expect_rewrite(simplify_algebra, "fn f(x: f64[2]) { return mul(gt(x, x), lt(x, x)) }",
                 "fn f(x) { return logical_and(gt(x, x), lt(x, x)) }");
  expect_kept(simplify_algebra, "fn f(x: f64[2]) { return mul(gt(x, x), x) }");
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

TEST(Specialize, ALoopsTypesCoverEveryTrip) {
  const Typed program(R"(
    fn f(x: f32[5, 2], n: int) {
      fn body(go, i, h) { return (num.lt(i, n), num.add(i, 1), slice(h, 0, 1)) }
      return loop(body, true, 0, x)
    })");
  EXPECT_EQ(program.graph->output->type.str(), "(bool, int, f32[?, 2])");
}

TEST(Verifier, NamesThePassThatBreaksAProgram) {
  const Typed program("fn f(x: f64[2]) { return sin(x) }");
  const auto drop_operand = [](Graph* root) { root->output->inputs.pop_back(); };
  EXPECT_EQ(message_of<std::logic_error>([&] { run_pass("drop", drop_operand, program.graph); }),
            "after drop: sin takes 1 operands, but was given 0 (at <ir>:1)");
}

}  // namespace
}  // namespace anf::testing
