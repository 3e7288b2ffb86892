#include "ops/marks.h"

namespace anf {

Type sample_type(const Type& batch) {
  if (batch.is(Kind::Zero)) return batch;
  if (!batch.tensor() || batch.tensor()->rank() == 0) return Kind::Any;
  TensorType sample = *batch.tensor();
  sample.sizes.erase(sample.sizes.begin());
  if (sample.strides) sample.strides->erase(sample.strides->begin());
  return batch.maybe_zero() ? Type(sample).or_zero() : sample;
}

Type batch_type(const Type& sample, const Size& count) {
  Type batch = sample;
  if (const TensorType* tensor = sample.tensor()) {
    Shape sizes = tensor->sizes;
    sizes.insert(sizes.begin(), count);
    batch = TensorType::dense(tensor->dtype, tensor->device, std::move(sizes));
  } else if (sample.is(Kind::Tuple)) {
    std::vector<Type> elements = sample.elements();
    for (Type& element : elements) element = batch_type(element, count);
    batch = Type::tuple(std::move(elements));
  }
  return sample.maybe_zero() ? batch.or_zero() : batch;
}

}  // namespace anf
