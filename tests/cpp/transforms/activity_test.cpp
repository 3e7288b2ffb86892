#include "transforms/k/activity.h"

#include "../support.h"

namespace anf::testing {
namespace {

// For the control call that the text's first graph returns.
std::vector<bool> active_results_of(const std::string& text, const std::vector<bool>& arguments) {
  const Typed program(text);
  return active_results(program.graph->output, arguments);
}

TEST(Activity, NestedLoopsDoNotTakeExponentialTime) {
  constexpr int kDepth = 40;
  std::string text = "fn f(go: bool, x: f64[], y: f64[]) { return loop(body0, go, x, y) }";
  for (int i = 0; i < kDepth; ++i) {
    text += " fn body" + std::to_string(i) + "(go, x, y) { r = loop(body" + std::to_string(i + 1) +
            ", go, x, y)\n return (false, getitem(r, 1), getitem(r, 2)) }";
  }
  text += " fn body" + std::to_string(kDepth) + "(go, x, y) { return (false, sin(x), cos(y)) }";
  EXPECT_EQ(active_results_of(text, {false, true, false}), (std::vector{false, true, false}));
}

// Each level of the recursion passes the gradient on by one result.
TEST(Activity, ARecursionIsFollowedUntilNothingChanges) {
  const std::string text = R"(
    fn main(n: int, x: f64[], y: f64[]) { return invoke(f, n, x, y) }
    fn f(n, x, y) {
      r = branch(num.lt(0, n), more, done, n, x, y)
      return (getitem(r, 0), getitem(r, 1), getitem(r, 2), getitem(r, 3))
    }
    fn more(n, x, y) {
      r = invoke(f, num.sub(n, 1), x, y)
      return (y, getitem(r, 0), getitem(r, 1), y)
    }
    fn done(n, x, y) { return (x, y, y, y) })";
  EXPECT_EQ(active_results_of(text, {false, true, false}), (std::vector{true, true, true, false}));
}

}  // namespace
}  // namespace anf::testing
