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
    case Kind::Function:
      return TypeClass::Function;
    case Kind::Env:
      return TypeClass::Env;
    default:
      return TypeClass::Any;
  }
}

// Whether every call that `narrow` describes is also described by `wide`.
bool within(const Signature& narrow, const Signature& wide) {
  for (size_t i = 0; i < wide.size(); ++i) {
    TypeClass type = i < narrow.size() ? narrow[i] : TypeClass::Any;
    while (type != wide[i] && type != TypeClass::Any) type = parent(type);
    if (type != wide[i]) return false;
  }
  return true;
}

std::string text(const Signature& signature) {
  static constexpr std::array kNames = {
      "any",    "none",        "zero",           "number", "int",      "bool", "float",
      "tensor", "real tensor", "complex tensor", "tuple",  "function", "env"};
  return tuple_text(signature,
                    [](TypeClass type) { return std::string(kNames[static_cast<size_t>(type)]); });
}

}  // namespace

void MultitypeFuncGraph::add(Signature signature, Body body) {
  overloads_.push_back({std::move(signature), std::move(body)});
}

Node* MultitypeFuncGraph::emit(const Builder& builder, NodeSpan arguments) const {
  Signature given;
  for (Node* argument : arguments) given.push_back(classify(argument->current()->type));
  std::vector<const Overload*> matches;
  for (const Overload& overload : overloads_) {
    if (overload.signature.size() <= given.size() && within(given, overload.signature)) {
      matches.push_back(&overload);
    }
  }
  for (const Overload* best : matches) {
    const auto beaten = [&](const Overload* other) {
      return within(best->signature, other->signature);
    };
    if (std::ranges::all_of(matches, beaten)) return best->body(builder, arguments);
  }
  const std::string problem = matches.empty() ? " has no overload for " : " is ambiguous for ";
  throw TypeError(
      name_ + problem + text(given) + ". It has " +
          comma_separated(overloads_,
                          [](const Overload& overload) { return text(overload.signature); }),
      builder.origin);
}

}  // namespace anf
