// Functions whose code is generated from the types of their arguments.
#pragma once

#include "ops/builder.h"

namespace anf {

class MetaGraph : public Object {
 public:
  // Adds the code for these arguments where the builder stands, and returns the result.
  virtual Node* emit(const Builder& builder, NodeSpan arguments) const = 0;
};

}  // namespace anf
