// How backward is cut into autograd nodes, and what each saves.
#include "pipeline/plan.h"

#include "../text.h"
#include "ops/infer.h"
#include "transforms/min_cut.h"

namespace anf::testing {
namespace {

// Every parameter requires a gradient.
std::unique_ptr<Plan> plan(const std::string& text, vm::Tier tier = vm::Tier::Fused) {
  Module module;
  Graph* source = read(text, module);
  const Signature signature{
      types_of(source->parameters), std::vector(source->parameters.size(), true), {}, tier};
  return std::make_unique<Plan>(source, signature, probing_host());
}

std::string saved(const Segment& segment) {
  return comma_separated(segment.saved(), [](const Segment::Saved& entry) {
    return (entry.value == entry.original ? "" : "copy of ") + entry.original->name;
  });
}

TEST(AutogradLayout, ResultsShareANodeOnlyForTheWorkThatTheyShare) {
  EXPECT_EQ(plan("fn f(x: f64[2], y: f64[2]) { return (sin(mul(x, y)),) }")->segments.size(), 1U);
  EXPECT_EQ(plan("fn f(x: f64[2], y: f64[2]) { return (sin(x), cos(y)) }")->segments.size(), 2U);
  EXPECT_EQ(plan("fn f(x: f64[2]) { h = exp(x) return (sin(h), cos(h)) }")->segments.size(), 3U);
}

TEST(AutogradLayout, AResultThatFeedsAnotherIsAnInputOfItsNode) {
  const auto compiled = plan("fn f(x: f64[2]) { h = exp(x) return (sin(h), h) }");
  ASSERT_EQ(compiled->segments.size(), 2U);
  EXPECT_EQ(compiled->segments[1].inputs(), compiled->segments[0].outputs());
}

TEST(Saving, AChainIsComputedAgainFromItsInput) {
  const char* chain =
      "fn f(x: f32[4096]) { a = mul(x, x) b = add(a, 1) c = mul(b, b) return (sum(mul(c, c)),) }";
  EXPECT_EQ(saved(plan(chain)->segments[0]), "x");
  EXPECT_EQ(saved(plan(chain, vm::Tier::Aten)->segments[0]), "x, b, c");
}

TEST(Saving, AProductsOperandIsKeptAndAViewIsNot) {
  const auto compiled =
      plan("fn f(x: f32[8, 8], w: f32[8, 8]) { h = tanh(mm(x, t(w))) return (sum(mm(h, w)),) }");
  EXPECT_EQ(saved(compiled->segments[0]), "x, w, h");
}

TEST(Saving, AnInputThatEagerDoesNotSaveIsCopied) {
  const auto compiled =
      plan("fn f(x: f32[64, 64], b: f32[64]) { z = add(mul(x, x), b) return (sum(sin(z)),) }");
  EXPECT_EQ(saved(compiled->segments[0]), "x, copy of b");
}

TEST(Saving, ACheckpointKeepsOnlyItsInputs) {
  const auto compiled = plan(R"(
    fn f(x: f32[8, 8], w: f32[8, 8]) {
      recompute a = mm(x, w)
      recompute b = tanh(a)
      recompute c = mm(b, w)
      return (sum(c),)
    })");
  EXPECT_EQ(saved(compiled->segments[0]), "x, w");
}

TEST(Segment, BackwardComputesOnlyWhatIsAskedFor) {
  const auto compiled = plan("fn f(x: f64[2], y: f64[2]) { return (mul(x, y),) }");
  const Segment& segment = compiled->segments[0];
  Module module;
  expect_ir(segment.backward(segment.usual_douts(), {false, true}, module),
            "fn b(x, y, dout) { return (zero, mul(dout, x)) }");
}

TEST(MinCut, TakesTheCheapestCutNearestTheSink) {
  MinCut cut;
  const int a = cut.add_vertex();
  const int b = cut.add_vertex();
  const int c = cut.add_vertex();
  cut.add_edge(MinCut::kSource, a, 3);
  cut.add_edge(a, b, 3);
  cut.add_edge(b, c, 2);
  cut.add_edge(b, MinCut::kSink, 2);
  cut.add_edge(c, MinCut::kSink, 9);
  EXPECT_EQ(cut.solve(), (std::vector{false, true, false, true, true}));
}

}  // namespace
}  // namespace anf::testing
