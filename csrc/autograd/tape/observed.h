// A call that the dispatcher made, split into what a rule is built for and what it is run on.
#pragma once

#include <ATen/core/function_schema.h>

#include "ops/builder.h"
#include "pipeline/guards.h"

namespace anf::tape {

// Its key spells out the whole call but for the leaves, so a graph can be built from the key alone.
class Observed {
 public:
  // A number that may change from step to step is a leaf, unless `fixes_numbers`.
  Observed(const Primitive& primitive, bool fixes_numbers);

  // Both return false for what the IR can't hold.
  bool add_arguments(const c10::FunctionSchema& schema, Arguments arguments);
  bool add_results(Arguments results);
  // The result of an in-place call that has yet to run.
  void add_written(const at::Tensor& self);

  const Primitive& primitive;
  Key key;
  c10::SmallVector<IValue, 8> leaves;  // Tensors and numbers: the arguments', then the results'.
  size_t argument_leaves = 0;

 private:
  bool add(const IValue& value, c10::TypeKind declared, bool is_result);
  void add_number(const IValue& number, bool may_vary);
  void add_tensor(const at::Tensor& tensor, bool requires_grad);

  bool fixes_numbers_;
};

// An observed call in a graph, with a new parameter for each leaf.
struct Outline {
  Outline(const Builder& builder, const Observed& call);

  Nodes arguments;
  Node* out;
  std::vector<bool> requires_grad;  // For each leaf.
};

}  // namespace anf::tape
