#include <algorithm>
#include <filesystem>
#include <fstream>

#include "../text.h"
#include "ir/clone.h"
#include "ir/parse.h"
#include "ir/print.h"
#include "ir/verify.h"
#include "opt/passes.h"
#include "transforms/k/expand.h"

namespace anf::testing {
namespace {

constexpr const char* kClosures = R"(
  fn f(x: f64[3], w: f64[3], n: int) {
    fn outer(k) {
      fn inner() { return (mul(getitem(invoke(outer, num.sub(k, 1)), 0), h),) }
      fn stop() { return (x,) }
      return branch(num.lt(0, k), inner, stop)
    }
    h = sin(w)
    return invoke(outer, n)
  })";

Graph* named(const Manager& manager, const std::string& name) {
  return *std::ranges::find(manager.graphs(), name, &Graph::name);
}

std::string names(const Nodes& nodes) {
  return comma_separated(nodes, [](const Node* node) { return node->name; });
}

std::string parse_error(const std::string& text) {
  Module module;
  return message_of<Error>([&] { read(text, module); });
}

TEST(Manager, FreeVariablesIncludeThoseOfMentionedClosures) {
  Module module;
  const Manager manager(read(kClosures, module));
  EXPECT_EQ(names(manager.free_variables(named(manager, "f"))), "");
  EXPECT_EQ(names(manager.free_variables(named(manager, "outer"))), "x, h");
  EXPECT_EQ(names(manager.free_variables(named(manager, "inner"))), "x, k, h");
  EXPECT_FALSE(manager.root_is_recursive());
  EXPECT_TRUE(Manager(named(manager, "outer")).root_is_recursive());
}

TEST(Manager, ACaptureRunsBeforeTheCallThatMentionsItsClosure) {
  Module module;
  Graph* graph = read("fn f(x) { fn g() { return h }\n y = g()\n h = sin(x)\n return y }", module);
  EXPECT_EQ(names(Manager(graph).calls(graph)), "h, y");
}

TEST(Manager, UsersFollowAReplacement) {
  Module module;
  Graph* graph = read("fn f(x, y) { a = sin(x)\n b = mul(a, a)\n return b }", module);
  Node* a = graph->output->operand(0);
  EXPECT_EQ(Manager(graph).uses(a).size(), 2U);
  a->replacement = graph->parameters[1];
  const Manager manager(graph);
  EXPECT_EQ(manager.uses(graph->parameters[1]).size(), 2U);
  EXPECT_TRUE(manager.uses(graph->parameters[0]).empty());
  EXPECT_EQ(names(manager.calls(graph)), "b");
}

TEST(Manager, ALongChainNeedsNoNativeStack) {
  Module module;
  Graph* graph = read("fn f(x) { return sin(x) }", module);
  Node* sine = graph->output->callee();
  for (int i = 0; i < 200'000; ++i)
    graph->output = graph->add_call({sine, graph->output}, {.order = -i});
  Module other;
  Graph* copy = clone(graph, other);
  EXPECT_EQ(Manager(copy).calls(copy).size(), 200'001U);
}

TEST(Text, ParsesBackWithTypesFlagsAndOrigins) {
  const char* constants = R"(
    fn g(变量: f32[2, ?]@cuda:1, t: (int, c128[3, 2]<1, 3>?)) {
      pin a: f32[2]? = add(变量, -0.0, 1e+300)  at "a \"b\".py" 7
      recompute b = gelu(a, "tanh")
      r = rand((2, 3), f64, none, @cpu; token)
      return after((b, t, (1,), (), <1.5, -inf>, nan, true, zero), after(token, r))
    })";
  for (const char* text : {kClosures, constants}) {
    Module module;
    const PrintOptions all{.call_types = true, .origins = true};
    const std::string printed = print(read(text, module), all);
    Graph* again = read(printed, module);
    EXPECT_EQ(print(again, {.call_types = true}), print(read(text, module), {.call_types = true}));
    EXPECT_EQ(count(print(again, all), R"(at "a \"b\".py" 7)"), text == constants ? 1U : 0U);
  }
}

TEST(Text, TheManualsProgramsParse) {
  const auto root = std::filesystem::canonical("/proc/self/exe").parent_path().parent_path();
  for (const char* page : {"docs/ir.md", "docs/architecture.md"}) {
    const std::string text = (std::ostringstream() << std::ifstream(root / page).rdbuf()).str();
    EXPECT_GT(count(text, "```\nfn "), 0U) << page;
    for (size_t at = 0; (at = text.find("```\nfn ", at)) != std::string::npos;) {
      at += 3;
      EXPECT_NO_THROW(Typed(text.substr(at, text.find("```", at) - at))) << page;
    }
  }
}

TEST(Text, ANameNeverHidesAPrimitiveOrAKeyword) {
  Module module;
  Graph* graph = read("fn f(a, b) { c = sin(a)\n return mul(sin(c), b) }", module);
  graph->parameters[0]->name = "sin";
  graph->parameters[1]->name = "zero";
  expect_ir(graph, print(graph));
}

TEST(Text, LineEndingsTabsAndAByteOrderMarkChangeNothing) {
  Module module;
  expect_ir(read("\xEF\xBB\xBF"
                 "fn f(x) {\r\n\ty = sin(x) # comment\r\n\treturn y\r\n}",
                 module),
            "fn f(x) { return sin(x) }");
}

TEST(Text, FaultsAreNamedWithTheirLine) {
  EXPECT_EQ(parse_error("fn f(x) {\n return y }"), "y is not defined (at <ir>:2)");
  EXPECT_EQ(parse_error("fn f(x) { return sin(x, x) }"),
            "sin takes 1 operands, but was given 2 (at <ir>:1)");
  EXPECT_EQ(parse_error("fn f(x) { a = sin(a) return a }"), "a node depends on itself (at <ir>:1)");
  EXPECT_EQ(parse_error("fn f(x) { a = b b = a return a }"), "a name defines itself (at <ir>:1)");
  EXPECT_EQ(parse_error("fn f(x) { return rand((1,)) }"), "an effect needs a token (at <ir>:1)");
  EXPECT_EQ(parse_error("fn f(x) { return 3(x) }"),
            "only a primitive or a graph can be called (at <ir>:1)");
  EXPECT_EQ(parse_error("fn f(x"), "expected ')', but found the end (at <ir>:1)");
  EXPECT_EQ(parse_error("fn f(x) { return " + std::string(100'000, '(')),
            "the text nests deeper than 200 (at <ir>:1)");
}

TEST(Text, NoPrefixOfAProgramCrashesTheParser) {
  const std::string text = kClosures;
  for (size_t length = 0; length < text.size(); ++length)
    EXPECT_NE(parse_error(text.substr(0, length)), "");
}

TEST(Verify, RejectsAnEscapedVariableAndAnUnfilledHole) {
  Module module;
  Graph* graph = read("fn f(x) { fn g(y) { return y }\n return (g, x) }", module);
  graph->output->inputs[2] = graph->output->operand(0)->as_graph()->parameters[0];
  EXPECT_EQ(message_of<Error>([&] { verify(graph); }), "a variable of g is used outside it");
  graph->output->inputs[2] = module.add_hole();
  EXPECT_EQ(message_of<Error>([&] { verify(graph); }), "a hole was never filled in f");
}

TEST(Type, JoinForgetsOnlyWhatDiffers) {
  const auto f64 = [](Shape sizes) {
    return Type(TensorType::dense(DType::Double, c10::kCPU, std::move(sizes)));
  };
  EXPECT_EQ(f64({2, 3}).join(f64({2, 4})).str(), "f64[2, ?]");
  EXPECT_EQ(f64({2}).join(Kind::Zero).str(), "f64[2]?");
  EXPECT_EQ(f64({2}).join(f64({2, 2})).str(), "any");
  EXPECT_EQ(Type::of(1).join(Type::of(2)), Type(Kind::Int));
  EXPECT_FALSE(Type::of(0.0).join(Type::of(-0.0)).constant());
}

TEST(Origin, SurvivesInliningAndK) {
  Typed program(R"(
    fn f(x: f64[3]) { return grad((g(x),), (x,), (none,)) }
    fn g(x) { y = sin(x)  at "model.py" 12
              return y })");
  differentiate(program.graph);
  const Manager manager(program.graph);
  const Node* cosine = *std::ranges::find_if(manager.calls(program.graph),
                                             [](const Node* call) { return call->calls("cos"); });
  EXPECT_EQ(cosine->origin.str(), "model.py:12");
  EXPECT_EQ(cosine->origin.role, Role::Backward);
}

}  // namespace
}  // namespace anf::testing
