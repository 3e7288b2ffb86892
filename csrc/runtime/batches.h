// The tensors that torch.vmap wraps. Its header can't be compiled after autograd's, so it stays
// here.
#pragma once

#include <ATen/core/Tensor.h>

namespace anf::vm {

struct Batch {
  at::Tensor samples;
  int64_t dim;
  int64_t level;  // Of the vmap, among those that are nested.
};

std::optional<Batch> batch_in(const at::Tensor& tensor);
at::Tensor wrap(const Batch& batch);

}  // namespace anf::vm
