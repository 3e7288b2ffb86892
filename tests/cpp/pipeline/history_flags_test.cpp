#include "pipeline/history_flags.h"

#include "../text.h"

namespace anf::testing {
namespace {

constexpr const char* kSwapping = R"(
    fn f(w: f64[3], h: f64[3], go: bool) {
      return (getitem(loop(body, go, h, w), 1),)
    }
    fn body(go, a, b) { return (false, b, a) })";

TEST(HistoryFlags, FollowTheCarriesOfALoop) {
  const Typed program(kSwapping);
  ASSERT_TRUE(add_history_flags(program.graph, {true, false, false}));
  expect_ir(program.graph, R"(
    fn f(w, h, go) {
      ends = loop(body, go, h, w, false, true)
      flag = getitem(ends, 3)
      return (getitem(ends, 1), flag)
    }
    fn body(go, a, b, flag_a, flag_b) { return (false, b, a, flag_b, flag_a) })");
}

TEST(HistoryFlags, AreLeftOutWhereEveryPathAgrees) {
  const Typed program(kSwapping);
  EXPECT_FALSE(add_history_flags(program.graph, {true, true, false}));
  expect_ir(program.graph, kSwapping);
}

}  // namespace
}  // namespace anf::testing
