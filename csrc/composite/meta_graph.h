// Functions whose code is generated from the types of their arguments.
#pragma once

#include "ops/builder.h"

namespace anf {

// As a callee it is expanded by the specialiser, once its arguments' types are known.
class MetaGraph : public Object {
 public:
  // Adds the code for these arguments where the builder stands, and returns the result.
  virtual Node* emit(const Builder& builder, NodeSpan arguments) const = 0;
};

// Calls any function. A meta graph is expanded at once.
Node* apply_now(const Builder& builder, Node* function, Nodes arguments);

}  // namespace anf
