// Sums and products of tensors, with constant factors kept aside so that they cost no call.
#pragma once

#include <c10/core/MemoryFormat.h>

#include <map>

#include "ops/expr.h"

namespace anf::taylor {

inline constexpr auto kContiguous = static_cast<int64_t>(c10::MemoryFormat::Contiguous);

// scale * node, or the number `scale` alone if the node is null.
struct Scaled {
  double scale = 1;
  Node* node = nullptr;
};

// A sum. With no terms it is absent, which is not the same as zeros.
using Terms = std::vector<Scaled>;

// Equal calls are made once, so equal terms can be told by their nodes.
class Algebra {
 public:
  explicit Algebra(Graph* graph) : builder(graph), first_id_(graph->module->add_hole()->id) {}

  // Whether the node was made after this object, and so is not the program's own.
  bool is_new(const Node* node) const { return node->id > first_id_; }

  Node* call(const Primitive* primitive, const Nodes& operands);
  Node* call(std::string_view name, Operands operands);
  Expr operator()(Node* node) const { return {builder, node}; }

  Node* reshaped(Node* tensor, const Shape& sizes);
  Node* expanded(Node* tensor, const Shape& sizes);
  Node* filled(const Shape& sizes, double value, const TensorType& like);
  // A tensor of one dimension that holds these numbers.
  Node* vector(const std::vector<double>& values, const TensorType& like);

  Scaled product(const Scaled& a, const Scaled& b);
  // The sum, of at least one term. It is a number if they all are.
  Node* total(Terms terms);
  // The same, with the largest scale taken out.
  Scaled factored(Terms terms);

  Builder builder;

 private:
  Node* times(Node* node, double factor);

  uint64_t first_id_;
  std::map<Nodes, Node*> calls_;
};

inline const Shape& sizes_of(const Node* tensor) { return tensor->type.tensor()->sizes; }

}  // namespace anf::taylor
