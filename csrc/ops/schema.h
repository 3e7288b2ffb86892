// Reads operators' schemas from PyTorch's dispatcher.
#pragma once

#include "ir/primitive.h"

namespace c10 {
class OperatorHandle;
}

namespace anf {

// Names are "mul.Tensor" or "mylib::op".
std::optional<Primitive> read_schema(const std::string& name);

// The operator that PyTorch offers as the functional twin of one that writes, if there is one.
std::optional<std::string> functional_twin(const std::string& name);

// How many of an operator's results are not written arguments.
int fresh_results(const std::string& name);

c10::OperatorHandle operator_handle(const std::string& name);

}  // namespace anf
