#include "opt/functionalize.h"

#include "../text.h"

namespace anf::testing {
namespace {

void expect_functional(const std::string& before, const std::string& after) {
  const Typed program(before);
  functionalize(program.graph);
  expect_ir(program.graph, after);
}

TEST(Functionalize, ReadsSeeTheWritesBeforeThem) {
  expect_functional(R"(
    fn f(x: f64[3]) {
      y = sin(x)
      before = exp(y)
      t = after(token, add_(y, x; token))
      return after((before, exp(y)), t)
    })",
                    R"(
    fn f(x) {
      y = sin(x)
      before = exp(y)
      return after((before, exp(add(y, x))), token)
    })");
}

TEST(Functionalize, AWriteToAViewReachesItsBaseAndSiblings) {
  expect_functional(R"(
    fn f(x: f64[2, 3]) {
      y = sin(x)
      row = select.int(y, 0, 1)
      column = select.int(y, 1, 0)
      t = after(token, mul_(row, 2; token))
      return after((cos(column),), t)
    })",
                    R"(
    fn f(x) {
      y = sin(x)
      y2 = select_scatter(y, mul(select.int(y, 0, 1), 2), 0, 1)
      return after((cos(select.int(y2, 1, 0)),), token)
    })");
}

TEST(Functionalize, AWriteCutsTheEdgeBetweenTwoViews) {
  expect_functional(R"(
    fn f(x: f64[2, 3]) {
      y = sin(x)
      outer = t(y)
      inner = select.int(outer, 0, 1)
      return after((outer, inner), after(token, neg_(y; token)))
    })",
                    R"(
    fn f(x) {
      y = neg(sin(x))
      outer = t(y)
      twin = t(y)
      return after((outer, select.int(twin, 0, 1)), token)
    })");
}

TEST(Functionalize, AViewsIndexSeesEarlierWrites) {
  expect_functional(R"(
    fn f(x: f64[3]) {
      y = sin(x)
      t = after(token, neg_(y; token))
      largest = select.int(y, 0, _local_scalar_dense(argmax(y)))
      return after((y,), after(t, mul_(largest, 2; t)))
    })",
                    R"(
    fn f(x) {
      y = neg(sin(x))
      i = _local_scalar_dense(argmax(y))
      return after((select_scatter(y, mul(select.int(y, 0, i), 2), 0, i),), token)
    })");
}

TEST(Functionalize, AWrittenInputBecomesAResult) {
  const Typed program(
      "fn f(x: f64[3], y: f32[3]) { return after((x,), after(token, add_(y, x; token))) }");
  EXPECT_EQ(written_parameters(program.graph), std::vector<size_t>{1});
  const std::vector<WrittenInput> written = functionalize(program.graph);
  ASSERT_EQ(written.size(), 1U);
  EXPECT_EQ(written[0].position, 1U);
  expect_ir(program.graph, "fn f(x, y) { return after((x, _to_copy(add(y, x), f32)), token) }");
}

TEST(Functionalize, AWriteThroughDetachKeepsTheHistory) {
  expect_functional(R"(
    fn f(x: f64[3]) {
      y = sin(x)
      return after((y,), after(token, mul_(detach(y), 2; token)))
    })",
                    R"(
    fn f(x) {
      y = sin(x)
      return after((attach(mul(detach(y), 2), y),), token)
    })");
}

TEST(Functionalize, ANewLeafKeepsItsHistoryThroughAWrite) {
  expect_functional(R"(
    fn f(x: f64[3]) {
      y = sin(x)
      leaf = alias(detach(y))
      return after((leaf,), after(token, mul_(y, 2; token)))
    })",
                    R"(
    fn f(x) {
      y = sin(x)
      leaf = alias(detach(y))
      return after((attach(detach(mul(y, 2)), leaf),), token)
    })");
}

TEST(Functionalize, ARandomWriteStaysInTheChainOfEffects) {
  expect_functional(R"(
    fn f(x: f64[3]) {
      y = sin(x)
      t = after(token, normal_(y; token))
      return after((y,), t)
    })",
                    R"(
    fn f(x) {
      y = functional::normal_(sin(x); token)
      t = after(token, y)
      return after((y,), t)
    })");
}

TEST(Functionalize, RefusesAViewThatHasNoInverse) {
  const Typed program(
      "fn f(x: f64[6]) { return after((), after(token, zero_(unfold(x, 0, 2, 1); token))) }");
  EXPECT_EQ(message_of<Unsupported>([&] { functionalize(program.graph); }),
            "a write through the view unfold (at <ir>:1)");
}

}  // namespace
}  // namespace anf::testing
