// Control calls: the passes that reshape them, their gradients, and the VM that runs them.
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "../support.h"
#include "ir/print.h"
#include "opt/functionalize.h"
#include "opt/passes.h"

namespace anf::testing {
namespace {

// x * w ** n
constexpr const char* kPower = R"(
  fn body(go, i, y) { j = num.add(i, 1) return (num.lt(j, n), j, mul(y, w)) }
  power = getitem(loop(body, num.lt(0, n), 0, x), 2)
)";

std::string with_power(const std::string& rest) {
  return std::string("fn f(x: f64[2], w: f64[2], n: int) {") + kPower + rest + "}";
}

std::string slope(const std::string& y, const std::string& x) {
  return "getitem(grad((sum(" + y + "),), (" + x + ",), (none,)), 0)";
}

TEST(Lift, CapturesBecomeArgumentsOfBothBodies) {
  const Typed typed(R"(fn f(c: bool, x: f64[2], y: f64[2]) {
    fn a() { return (sin(x),) }
    fn b() { return (cos(y),) }
    return branch(c, a, b) })");
  lift_bodies(typed.graph);
  expect_ir(typed.graph, R"(fn f(c, x, y) { return branch(c, a, b, x, y) }
    fn a(x, y) { return (sin(x),) }
    fn b(x, y) { return (cos(y),) })");
}

TEST(Prune, ACarryThatOnlyFeedsItselfGoes) {
  const Typed typed(R"(fn f(c: bool, x: f64[2]) { return getitem(loop(body, c, x, x, x), 2) }
    fn body(go, idle, y, w) { return (false, mul(idle, w), sin(y)) })");
  EXPECT_TRUE(prune_control(typed.graph));
  expect_ir(typed.graph, R"(fn f(c, x) { return getitem(loop(body, c, x), 1) }
    fn body(go, y) { return (false, sin(y)) })");
}

TEST(Functionalize, AWrittenTensorBecomesACarry) {
  const Typed typed(R"(fn f(c: bool, x: f64[2]) {
    h = exp(x)
    fn body(go, t) { return (false, after(t, sin_(h; t))) }
    return after((h,), getitem(loop(body, c, token), 1)) })");
  functionalize(typed.graph);
  expect_ir(typed.graph, R"(fn f(c, x) {
    r = loop(body, c, token, exp(x))
    return after((getitem(r, 2),), getitem(r, 1)) }
    fn body(go, t, h) { return (false, t, sin(h)) })");
}

TEST(Finalize, ALoopsWeightIsTransposedOnce) {
  const Typed typed(R"(fn f(c: bool, x: f64[4, 16], w: f64[16, 16]) {
    return getitem(loop(body, c, x, w), 1) }
    fn body(go, y, w) { return (false, mm(y, t(w))) })");
  finalize(typed.graph);
  expect_ir(typed.graph, R"(fn f(c, x, w) {
    return getitem(loop(body, c, x, view(view(t(w), (256,)), (16, 16))), 1) }
    fn body(go, y, w) { return (false, mm(y, w)) })");
}

TEST(Finalize, AMatrixThatALoopAppliesToVectorsIsPutInColumns) {
  const Typed typed(R"(fn f(c: bool, x: f64[16], w: f64[16, 16]) {
    return getitem(loop(body, c, x, w), 1) }
    fn body(go, y, w) { return (false, mv(w, y)) })");
  finalize(typed.graph);
  expect_ir(typed.graph, R"(fn f(c, x, w) {
    return getitem(loop(body, c, x, view(view(t(w), (256,)), (16, 16))), 1) }
    fn body(go, y, w) { return (false, mv(t(w), y)) })");
}

TEST(Finalize, TheGradientOfAPartIsAddedInPlace) {
  const Typed typed(R"(fn f(a: f64[3, 2], d: f64[2], i: int) {
    return accumulate(a, select_backward(d, (3, 2), 0, i)) })");
  finalize(typed.graph);
  expect_ir(typed.graph, "fn f(a, d, i) { return add_at(a, (3, 2), none, d, 0, i, none, none) }");
}

TEST(Finalize, TheGradientOfAFewRowsIsAddedInPlace) {
  const Typed typed(R"(fn f(a: f64[30, 2], d: f64[3, 2], i: i64[3]) {
    return accumulate(a, index_add(full((30, 2), 0, f64, none, @cpu), 0, i, d)) })");
  typed.graph->output->operand(1)->origin.role = Role::Backward;
  finalize(typed.graph);
  expect_ir(typed.graph, R"(fn f(a, d, i) { return add_at(a, (30, 2), "index_add", 0, i, d, 1) })");
}

TEST(Finalize, APartOfAPartIsWrittenInPlace) {
  const Typed typed(R"(fn f(a: f64[3, 4], v: f64[2], i: int) {
    return select_scatter(a, slice_scatter(select.int(a, 0, i), v, 0, 1, 3), 0, i) })");
  finalize(typed.graph);
  expect_ir(typed.graph,
            "fn f(a, v, i) { return write_at(a, none, v, 0, i, none, none, 0, 1, 3, 1) }");
}

TEST(Finalize, APartThatIsReadAfterAWriteIsCopiedOutBeforeIt) {
  const Typed typed(R"(fn f(a: f64[3, 4], v: f64[4]) {
    old = select.int(a, 0, 1)
    new = select_scatter(a, v, 0, 1)
    return add(new, old) })");
  finalize(typed.graph);
  expect_ir(typed.graph, R"(fn f(a, v) {
    old = clone(select.int(a, 0, 1))
    return add(write_at(after(a, old), none, v, 0, 1, none, none), old) })");
}

TEST(K, ALoopIsRightToThirdOrderOnBothTiers) {
  const at::Tensor x = sample({2});
  const at::Tensor w = sample({2}, 1);
  const std::string first = "a = " + slope("power", "w");
  const std::string third = first + " b = " + slope("a", "w") + " return " + slope("b", "w");
  for (const vm::Tier tier : {vm::Tier::Fused, vm::Tier::Aten}) {
    EXPECT_TRUE(
        close(run(with_power(first + " return a"), {x, w, 5}, tier), x.mul(w.pow(4)).mul(5)));
    EXPECT_TRUE(close(run(with_power(third), {x, w, 5}, tier), x.mul(w.pow(2)).mul(60)));
  }
}

TEST(K, ALoopsGradientIsALoop) {
  const std::vector<IValue> arguments = {sample({2}), sample({2}), 3};
  const std::string code =
      compile(with_power("return " + slope("power", "w")), arguments).bytecode().str();
  EXPECT_EQ(count(code, "= loop "), 2U);
}

TEST(K, ADeepRecursionRunsAndIsFreed) {
  const std::string text = R"(fn f(x: f64[2], n: int) {
    fn down(k) {
      fn stop_here() { return (x,) }
      fn go_on() { return (add(getitem(invoke(down, num.sub(k, 1)), 0), x),) }
      return (getitem(branch(num.eq(k, 0), stop_here, go_on), 0),) }
    y = getitem(invoke(down, n), 0)
    return )" + slope("y", "x") +
                           "}";
  EXPECT_TRUE(close(run(text, {sample({2}), 100'000}), tensor({100'001, 100'001})));
}

TEST(Shortcuts, AgreeWithATenAndLeaveErrorsToIt) {
  const at::Tensor x = sample({3, 4});
  const std::string pick = "fn f(x, i) { return select.int(x, 1, i) }";
  EXPECT_TRUE(close(run(pick, {x, -1}), x.select(1, 3)));
  EXPECT_THROW(run(pick, {x, 4}), c10::IndexError);
  EXPECT_TRUE(close(run("fn f(x, y) { return cat((x, y, x), -1) }", {x, sample({3, 1})}),
                    at::cat({x, sample({3, 1}), x}, 1)));
  const at::Tensor rows = tensor({2, 0, 2}).to(at::kLong);
  const std::string moved = "fn f(x, i) { return index_add(x, 0, i, index.Tensor(x, (i,))) }";
  EXPECT_TRUE(close(run(moved, {x, rows}), x.index_add(0, rows, x.index_select(0, rows))));
  EXPECT_THROW(run(moved, {x, rows.add(1)}), c10::IndexError);
  const std::string spread = R"(fn f(x, i) {
    j = expand(unsqueeze(i, 1), (3, 4))
    return scatter_add(x, 0, j, gather(x, 0, j)) })";
  EXPECT_TRUE(close(run(spread, {x, rows}), x.index_add(0, rows, x.index_select(0, rows))));
  EXPECT_THROW(run(spread, {x, rows.add(1)}), c10::Error);
  const std::string largest = "fn f(x) { return max(x) }";
  EXPECT_TRUE(close(run(largest, {x}), x.max()));
  EXPECT_TRUE(close(run(largest, {tensor({1, NAN, 2})}), tensor({NAN}).squeeze()));
}

}  // namespace
}  // namespace anf::testing
