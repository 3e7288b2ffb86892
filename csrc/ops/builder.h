// Adds typed calls to a graph.
#pragma once

#include "ops/primitives.h"

namespace anf {

// It simplifies as it goes: a call whose value is known, or a read of a tuple that it can see,
// creates nothing.
class Builder {
 public:
  explicit Builder(Graph* graph, const Origin& origin = {}) : graph(graph), origin(origin) {}

  Node* constant(const Value& value) const { return graph->module->constant(value); }
  Node* zero() const { return constant(Zero{}); }

  // Missing arguments take their defaults, and an effect without a token starts a new chain.
  Node* call(const Primitive* primitive, Nodes operands, const Type& declared = {}) const;
  Node* call(Op op, Nodes operands, const Type& declared = {}) const;
  Node* call(std::string_view name, Nodes operands) const;

  // A call of any function. Unless that is a primitive, its result is taken to have this type.
  Node* apply(Node* function, Nodes operands, const Type& result = {}) const;

  Node* tuple(Nodes elements) const { return call(Op::Tuple, std::move(elements)); }
  Node* item(Node* tuple, size_t index) const;
  Nodes items(Node* tuple) const;

  Graph* graph;
  Origin origin;  // Of the calls that follow.
};

}  // namespace anf
