#include "runtime/batches.h"

#include <ATen/functorch/BatchedTensorImpl.h>

namespace anf::vm {

std::optional<Batch> batch_in(const at::Tensor& tensor) {
  const auto* wrapper = at::functorch::maybeGetBatchedImpl(tensor);
  if (!wrapper) return std::nullopt;
  return Batch{wrapper->value(), wrapper->bdim(), wrapper->level()};
}

at::Tensor wrap(const Batch& batch) {
  return at::functorch::addBatchDim(batch.samples, batch.dim, batch.level);
}

}  // namespace anf::vm
