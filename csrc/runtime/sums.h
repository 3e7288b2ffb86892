// Sums of sensitivities, and the lists that hold residuals. Each takes its first operand by
// value, and works in that operand's memory if nothing else holds it.
#pragma once

#include <span>

#include "runtime/register.h"

namespace anf::vm {

Ints integers_in(const Register& tuple);
// As clone, which costs more than copying a small tensor does.
at::Tensor clone_of(const at::Tensor& tensor);
at::Tensor zeros_on_cpu(DType dtype, c10::IntArrayRef sizes);

Register accumulate(Register a, Register b);

Register list_add(Register list, int64_t index, std::span<Register> values);
Register list_stack(const Register& list, int64_t dim, const Register& sizes);
Register list_unbind(Register whole, int64_t dim);

}  // namespace anf::vm
