// Small tensors that the VM has finished with, kept to be used again.
//
// A new tensor costs three allocations, which is more than most kernels in a loop do.
#pragma once

#include "vm/values.h"

namespace anf::vm {

// Each thread keeps at most this much, in tensors of at most an eighth of it.
inline constexpr size_t kPoolBytes = 16 << 20;

// An uninitialised tensor, which nothing else holds.
at::Tensor allocate(const TensorType& type);

// Clears a value, and keeps its tensor if that was the last trace of it.
void recycle(IValue& value);

}  // namespace anf::vm
