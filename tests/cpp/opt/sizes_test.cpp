// What the passes do with symbolic sizes, as a program before and after.
#include "../text.h"
#include "opt/passes.h"
#include "transforms/k/expand.h"

namespace anf::testing {
namespace {

TEST(SymbolicSizes, ASizeIsAConstantThatKeepsNoTensorAlive) {
  const Typed program(R"(
    fn f(x: f64[s0, 6]) {
      y = view(sin(x), (-1, 3))
      return (num.add(size(y, 0), 1), num.lt(1, size(x, 0)))
    })");
  optimize(program.graph);
  expect_ir(program.graph, "fn f(x) { return ({2*s0 + 1}, true) }");
}

TEST(SymbolicSizes, AGradientIsSummedOnlyWhereBroadcastingIsPossible) {
  const Typed program(R"(
    fn f(x: f64[s0], y: f64[s0], z: f64[u1], d: f64[s0]) {
      return grad((add(add(x, y), z),), (x, z), (d,))
    })");
  differentiate(program.graph);
  expect_ir(program.graph, "fn f(x, y, z, d) { return (d, sum_to_size(d, ({u1},))) }");
}

TEST(NameSizes, BindsAnIntThatDecidesASize) {
  const Typed program(R"(
    fn f(n: int) { return (full((n, 3), 1.0, f64, none, @cpu), full((n,), 2.0, f64, none, @cpu)) })");
  EXPECT_TRUE(name_sizes(program.graph));
  expect_ir(program.graph, R"(
    fn f(n) {
      binding = bind(n, {i0}, none)
      a = full(({i0}, 3), 1.0, f64, none, @cpu)
      b = full(({i0},), 2.0, f64, none, @cpu)
      return after((a, b), after(token, binding))
    })");
  EXPECT_FALSE(name_sizes(program.graph));
}

TEST(NameSizes, BindsTheSizeOfAResultThatNothingCanTell) {
  const Typed program("fn f(x: f64[u0], y: f64[u1]) { return (sin(mul(x, y)),) }");
  EXPECT_TRUE(name_sizes(program.graph));
  expect_ir(program.graph, R"(
    fn f(x, y) {
      pin product = mul(x, y)
      binding = bind(product, {u2}, 0)
      return after((sin(product),), after(token, binding))
    })");
  EXPECT_EQ(program.graph->output->type.str(), "(f64[u2],)");
}

TEST(SymbolicSizes, AMeanBecomesASumAndADivision) {
  const Typed program("fn f(x: f64[s0, 3]) { return (mean(x), mean.dim(x, (1,))) }");
  finalize(program.graph);
  expect_ir(program.graph,
            "fn f(x) { return (div(sum.dim_IntList(x, (0, 1)), {3*s0}), mean.dim(x, (1,))) }");
}

}  // namespace
}  // namespace anf::testing
