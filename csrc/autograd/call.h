// Calls compiled code under autograd.
#pragma once

#include "pipeline/function.h"

namespace anf {

// Runs forward, joins its results to the autograd graph, and writes to the arguments.
std::vector<IValue> call(const std::shared_ptr<const Compiled>& compiled,
                         std::vector<IValue> arguments);

}  // namespace anf
