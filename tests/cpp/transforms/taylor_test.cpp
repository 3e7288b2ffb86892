// What Taylor mode makes of nested gradients.
#include "transforms/taylor/taylor.h"

#include "../support.h"
#include "opt/passes.h"
#include "transforms/taylor/unroll.h"

namespace anf::testing {
namespace {

class TaylorMode : public ::testing::Test {
 protected:
  void SetUp() override { taylor::policy = taylor::Policy::Always; }
  void TearDown() override { taylor::policy = taylor::Policy::ByWork; }

  static taylor::Outcome chosen(const Typed& program) {
    pin_observed(program.graph);
    taylor::Outcome outcome = taylor::choose_modes(program.graph);
    optimize(outcome.graph);
    return outcome;
  }
};

TEST_F(TaylorMode, ASumOfSecondDerivativesIsCarriedAsOne) {
  const Typed program(R"(
    fn f(x: f64[5, 2], w: f64[2, 1]) {
      slope = getitem(grad((sum(mm(exp(x), w)),), (x,), (none,)), 0)
      first = getitem(grad((sum(select.int(slope, 1, 0)),), (x,), (none,)), 0)
      second = getitem(grad((sum(select.int(slope, 1, 1)),), (x,), (none,)), 0)
      return (add(select.int(first, 1, 0), select.int(second, 1, 1)),)
    })");
  expect_ir(chosen(program).graph, R"(
    fn f(x, w) {
      one = full((1,), 1.0, f64, none, @cpu)
      nought = full((1,), 0.0, f64, none, @cpu)
      along_0 = view(cat((one, nought)), (1, 2))
      along_1 = view(cat((nought, one)), (1, 2))
      curvature = exp(x)
      product = mm(mul(curvature, add(mul(along_0, along_0), mul(along_1, along_1))), w)
      laplacian = view(product, (5,))
      total = sum(product)
      check = exit(num.eq(_local_scalar_dense(sub(total, total)), 0), -2, (); token)
      pin result = clone(laplacian, 0)
      done = after(token, check)
      return after((result,), done)
    })");
}

TEST_F(TaylorMode, CoupledRowsAreLeftToReverseMode) {
  const Typed program(R"(
    fn f(x: f64[2, 2], w: f64[2, 2]) {
      slope = getitem(grad((sum(exp(mm(w, x))),), (x,), (none,)), 0)
      return grad((sum(select.int(slope, 1, 0)),), (x,), (none,))
    })");
  const taylor::Outcome outcome = chosen(program);
  EXPECT_EQ(outcome.graph, program.graph);
  ASSERT_EQ(outcome.choices.size(), 1);
  EXPECT_EQ(outcome.choices[0].reason, "rows are not proved independent at mm");
}

TEST_F(TaylorMode, ALoopOverDimensionsIsWrittenOut) {
  const Typed program(R"(
    fn f(x: f64[5, 2], y: f64[5, 2]) {
      fn body(go, i, terms) {
        term = materialize(getitem(grad((select.int(mul(x, y), 1, i),), (x,), (none,)), 0), x)
        next = num.add(i, 1)
        return (num.lt(next, 2), next, list_add(terms, list_size(terms), term))
      }
      all: f64[2, 5, 2] = list_stack(getitem(loop(body, true, 0, zero), 2), 0, (2, 5, 2))
      return sum.dim_IntList(all, (0,))
    })");
  taylor::unroll_gradient_loops(program.graph);
  optimize(program.graph);
  expect_ir(program.graph, R"(
    fn f(x, y) {
      z = mul(x, y)
      column = select.int(z, 1, 0)
      sources = (x,)
      first = materialize(getitem(grad((column,), sources, (none,)), 0), x)
      second = materialize(getitem(grad((select.int(z, 1, 1),), sources, (none,)), 0), x)
      return add(first, second)
    })");
}

}  // namespace
}  // namespace anf::testing
