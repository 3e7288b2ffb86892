// A function with one body for each combination of argument types.
#pragma once

#include <functional>

#include "composite/meta_graph.h"
#include "composite/overloads.h"

namespace anf {

// A set of types. They form a tree under Any, with Bool under Int as in Python.
enum class TypeClass : uint8_t {
  Any,
  None,
  Zero,
  Number,
  Int,
  Bool,
  Float,
  Tensor,
  RealTensor,
  ComplexTensor,
  Tuple,
};

struct TypeClasses {
  using Class = TypeClass;
  // Whether every call that `narrow` describes is also described by `wide`.
  static bool within(const std::vector<Class>& narrow, const std::vector<Class>& wide);
  static std::string name(Class type);
};

class MultitypeFuncGraph : public MetaGraph {
 public:
  using Signature = std::vector<TypeClass>;
  using Body = std::function<Node*(const Builder&, NodeSpan)>;

  explicit MultitypeFuncGraph(std::string name) : overloads_(std::move(name)) {}

  // The signature covers the leading arguments. Any others may have any type.
  void add(Signature signature, Body body);

  // Takes the most specific overload that matches. None, or no single best one, is a TypeError.
  Node* emit(const Builder& builder, NodeSpan arguments) const override;
  std::string name() const override { return overloads_.name(); }

 private:
  Overloads<TypeClasses, Body> overloads_;
};

}  // namespace anf
