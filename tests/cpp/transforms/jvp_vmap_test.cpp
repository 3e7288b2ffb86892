// The IR before and after jvp and vmap.
#include "../text.h"
#include "transforms/k/expand.h"

namespace anf::testing {
namespace {

void expect_expansion(const std::string& before, const std::string& after) {
  const Typed program(before);
  differentiate(program.graph);
  expect_ir(program.graph, after);
}

TEST(Jvp, IsTheTransposeOfTheRule) {
  expect_expansion(R"(
    fn f(x: f32[3], t: f32[3]) { return jvp((sin(x),), (x,), (t,)) })",
                   "fn f(x, t) { return (mul(t, cos(x)),) }");
}

TEST(Jvp, PassesNoGradAndStopsAtDetach) {
  expect_expansion(R"(
    fn f(x: f32[3], t: f32[3]) { return jvp((no_grad(x), detach(x)), (x,), (t,)) })",
                   "fn f(x, t) { return (no_grad(t), zero) }");
}

TEST(Vmap, MakesOneProductWithASharedMatrix) {
  expect_expansion(R"(
    fn f(xs: f32[5, 2, 3], w: f32[3, 4]) {
      return (batch_of(tanh(mm(sample_of(xs, 5, 0), w)), 5, 0),)
    })",
                   "fn f(xs, w) { return (tanh(view(mm(view(xs, (10, 3)), w), (5, 2, 4))),) }");
}

TEST(Vmap, KeepsTwoLevelsApart) {
  expect_expansion(R"(
    fn f(xs: f32[5]) {
      inner = batch_of(sub(sample_of(xs, 5, 0), sample_of(xs, 5, 1)), 5, 1)
      return (batch_of(inner, 5, 0),)
    })",
                   "fn f(xs) { return (sub(unsqueeze(xs, 1), xs),) }");
}

TEST(Vmap, RefusesASampleThatEscapes) {
  const Typed program("fn f(xs: f32[5]) { return (sin(sample_of(xs, 5, 0)),) }");
  EXPECT_EQ(count(message_of<Unsupported>([&] { differentiate(program.graph); }), "escaped"), 1);
}

}  // namespace
}  // namespace anf::testing
