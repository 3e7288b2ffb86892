#include "composite/multitype.h"

#include <algorithm>
#include <array>

namespace anf {
namespace {

using Signature = MultitypeFuncGraph::Signature;

TypeClass parent(TypeClass type) {
  switch (type) {
    case TypeClass::Bool:
      return TypeClass::Int;
    case TypeClass::Int:
    case TypeClass::Float:
      return TypeClass::Number;
    case TypeClass::RealTensor:
    case TypeClass::ComplexTensor:
      return TypeClass::Tensor;
    default:
      return TypeClass::Any;
  }
}

TypeClass classify(const Type& type) {
  switch (type.kind()) {
    case Kind::None:
      return TypeClass::None;
    case Kind::Zero:
      return TypeClass::Zero;
    case Kind::Bool:
      return TypeClass::Bool;
    case Kind::Int:
      return TypeClass::Int;
    case Kind::Float:
      return TypeClass::Float;
    case Kind::Complex:
      return TypeClass::Number;
    case Kind::Tensor:
      return c10::isComplexType(type.tensor()->dtype) ? TypeClass::ComplexTensor
                                                      : TypeClass::RealTensor;
    case Kind::Tuple:
      return TypeClass::Tuple;
    default:
      return TypeClass::Any;
  }
}

}  // namespace

bool TypeClasses::within(const Signature& narrow, const Signature& wide) {
  for (size_t i = 0; i < wide.size(); ++i) {
    TypeClass type = i < narrow.size() ? narrow[i] : TypeClass::Any;
    while (type != wide[i] && type != TypeClass::Any) type = parent(type);
    if (type != wide[i]) return false;
  }
  return true;
}

std::string TypeClasses::name(TypeClass type) {
  static constexpr std::array kNames = {"any",         "none",           "zero",  "number",
                                        "int",         "bool",           "float", "tensor",
                                        "real tensor", "complex tensor", "tuple"};
  return kNames[static_cast<size_t>(type)];
}

void MultitypeFuncGraph::add(Signature signature, Body body) {
  overloads_.add(std::move(signature), std::move(body));
}

Node* MultitypeFuncGraph::emit(const Builder& builder, NodeSpan arguments) const {
  Signature given;
  for (Node* argument : arguments) given.push_back(classify(argument->current()->type));
  return overloads_.choose(given, builder.origin)(builder, arguments);
}

}  // namespace anf
