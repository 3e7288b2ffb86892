// The history of a result that backward() has gone through inside the call.
//
// Eager has freed that graph, so nothing is saved for it here. The result still needs a gradient,
// and a second backward raises.
#pragma once

#include <ATen/core/Tensor.h>

namespace anf {

// A tensor with the same memory, whose node leads to `sources` and raises if it is run.
at::Tensor with_freed_history(const at::Tensor& tensor, c10::ArrayRef<at::Tensor> sources);

}  // namespace anf
