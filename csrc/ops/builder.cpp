#include "ops/builder.h"

#include "ops/infer.h"

namespace anf {

Node* Builder::call(const Primitive* primitive, Nodes operands, const Type& declared) const {
  const std::vector<Argument>& arguments = primitive->arguments;
  for (Node*& operand : operands) operand = operand->current();
  while (operands.size() < arguments.size()) {
    const Argument& missing = arguments[operands.size()];
    if (!missing.default_value) {
      throw TypeError(primitive->name + " is missing its argument " + missing.name, origin);
    }
    operands.push_back(constant(*missing.default_value));
  }
  if (primitive->has_effect && operands.size() == arguments.size()) {
    operands.push_back(constant(Token{}));
  }
  if (!primitive->is_variadic && operands.size() > arguments.size() + primitive->has_effect) {
    throw TypeError(primitive->name + " was given too many arguments", origin);
  }

  if (primitive->op == Op::GetItem && operands[0]->calls(Op::Tuple)) {
    const int64_t index = operands[1]->type.integer().value_or(-1);
    if (index >= 0 && index < std::ssize(operands[0]->operands()))
      return operands[0]->operand(index);
  }
  Type type = infer(*primitive, types_of(operands), declared, graph->module->host().get());
  if (is_foldable(*primitive, type)) return constant(*type.value());
  operands.insert(operands.begin(), constant(primitive));
  Node* node = graph->add_call(std::move(operands), origin);
  node->type = std::move(type);
  node->declared = declared;
  return node;
}

Node* Builder::call(Op op, Nodes operands, const Type& declared) const {
  return call(primitive(op), std::move(operands), declared);
}

Node* Builder::call(std::string_view name, Nodes operands) const {
  return call(primitive(name), std::move(operands));
}

Node* Builder::apply(Node* function, Nodes operands, const Type& result) const {
  function = function->current();
  if (const auto* held = function->value.as<const Primitive*>()) {
    return call(*held, std::move(operands));
  }
  operands.insert(operands.begin(), function);
  Node* node = graph->add_call(std::move(operands), origin);
  node->type = result;
  return node;
}

Node* Builder::item(Node* tuple, size_t index) const {
  return call(Op::GetItem, {tuple, constant(static_cast<int64_t>(index))});
}

Nodes Builder::items(Node* tuple) const {
  tuple = tuple->current();
  if (!tuple->type.is(Kind::Tuple)) {
    throw TypeError("expected a tuple, but found " + tuple->type.str(), origin);
  }
  Nodes elements;
  for (size_t i = 0; i < tuple->type.elements().size(); ++i) elements.push_back(item(tuple, i));
  return elements;
}

}  // namespace anf
