#include "../text.h"
#include "composite/hyper_map.h"
#include "composite/multitype.h"

namespace anf::testing {
namespace {

// Maps `mul` over the elements of the program's result, which is a pair of trees.
Graph* multiplied(const Typed& program) {
  auto leaf = std::make_shared<MultitypeFuncGraph>("multiply");
  leaf->add({TypeClass::Tensor},
            [](const Builder& builder, NodeSpan x) { return builder.call("mul", {x[0], x[1]}); });
  const Builder builder(program.graph, program.graph->output->origin);
  program.graph->output = HyperMap(leaf).emit(builder, builder.items(program.graph->output));
  return program.graph;
}

TEST(HyperMap, KeepsTheStructureAndGivesEachLeafItsOwnTypes) {
  const Typed program("fn f(a: f64[2], b: f32[3]) { return ((a, (b, ())), (2, (b, ()))) }");
  expect_ir(multiplied(program), "fn f(a, b) { x = mul(a, 2) y = mul(b, b) return (x, (y, ())) }");
  EXPECT_EQ(program.graph->output->type.str(), "(f64[2], (f32[3], ()))");
}

TEST(HyperMap, UnequalStructuresShowBothSides) {
  const Typed program("fn f(a: f64[2]) { return ((a, a), (a,)) }");
  EXPECT_EQ(message_of<TypeError>([&] { multiplied(program); }),
            "HyperMap needs equal structures, but got (f64[2], f64[2]) and (f64[2],) (at <ir>:1)");
}

class Multitype : public ::testing::Test {
 protected:
  void add(MultitypeFuncGraph::Signature signature, const char* answer) {
    function_.add(std::move(signature),
                  [answer](const Builder& builder, NodeSpan) { return builder.constant(answer); });
  }

  std::string choose(const Value& a, const Value& b) {
    const Builder builder(module_.add_graph("f"));
    return function_.emit(builder, Nodes{builder.constant(a), builder.constant(b)})->value.str();
  }

 private:
  Module module_;
  MultitypeFuncGraph function_{"pick"};
};

TEST_F(Multitype, TheMostSpecificOverloadWinsInAnyOrder) {
  add({TypeClass::Int}, "int");
  add({TypeClass::Any}, "any");
  add({TypeClass::Bool}, "bool");
  EXPECT_EQ(choose(1, 0), "\"int\"");
  EXPECT_EQ(choose(true, 0), "\"bool\"");
  EXPECT_EQ(choose(1.0, 0), "\"any\"");
}

TEST_F(Multitype, AMissOrATieListsTheCandidates) {
  add({TypeClass::Int, TypeClass::Number}, "left");
  add({TypeClass::Number, TypeClass::Int}, "right");
  EXPECT_EQ(message_of<TypeError>([&] { choose(1, 1); }),
            "pick is ambiguous for (int, int). It has (int, number), (number, int)");
  EXPECT_EQ(message_of<TypeError>([&] { choose(1.0, 1.0); }),
            "pick has no overload for (float, float). It has (int, number), (number, int)");
}

}  // namespace
}  // namespace anf::testing
