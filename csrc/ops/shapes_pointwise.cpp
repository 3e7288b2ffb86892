// Broadcasting, type promotion and layout of element-wise operators.
#include <algorithm>
#include <numeric>

#include "ops/shapes.h"

namespace anf {
namespace {

// The result is dense, with its dimensions ordered as in the first operand that tells them apart.
std::optional<Shape> result_strides(const Shape& sizes,
                                    const std::vector<const TensorType*>& tensors) {
  if (std::ranges::any_of(tensors, [](const auto* tensor) { return !tensor->strides; })) return {};
  const auto stride = [&](const TensorType& tensor, size_t dim) -> int64_t {
    const size_t missing = sizes.size() - tensor.sizes.size();
    if (dim < missing || tensor.sizes[dim - missing] != sizes[dim]) return 0;
    return (*tensor.strides)[dim - missing].hint();
  };
  // Positive if `inner` belongs outside `outer`, negative if it doesn't, and 0 if nothing tells.
  const auto compare = [&](size_t inner, size_t outer) {
    for (const TensorType* tensor : tensors) {
      const int64_t a = stride(*tensor, inner);
      const int64_t b = stride(*tensor, outer);
      if (a == 0 || b == 0) continue;
      if (a != b) return a > b ? 1 : -1;
      if (sizes[inner].hint() > sizes[outer].hint()) return 1;
    }
    return 0;
  };
  std::vector<size_t> order(sizes.size());  // Innermost first.
  std::iota(order.rbegin(), order.rend(), 0);
  for (size_t i = 1; i < order.size(); ++i) {
    size_t moving = i;
    for (size_t j = i; j-- > 0;) {
      const int verdict = compare(order[j], order[moving]);
      if (verdict < 0) break;
      if (verdict > 0) std::swap(order[j], order[std::exchange(moving, j)]);
    }
  }
  Shape strides(sizes.size());
  Size step = 1;
  for (size_t dim : order) {
    strides[dim] = step;
    if (sizes[dim] != 0) step = step * sizes[dim];
  }
  return strides;
}

}  // namespace

// Tensors with dimensions outrank those without, unless only the latter are floats.
std::optional<DType> promoted_dtype(Types operands) {
  for (const bool has_dims : {true, false}) {
    std::optional<DType> dtype;
    for (const Type& operand : operands) {
      const TensorType* tensor = operand.tensor();
      if (!tensor || !c10::isFloatingType(tensor->dtype) || (tensor->rank() > 0) != has_dims)
        continue;
      dtype = c10::promoteTypes(dtype.value_or(tensor->dtype), tensor->dtype);
    }
    if (dtype) return dtype;
  }
  return std::nullopt;
}

// Covers calls that compute in a real floating dtype.
std::optional<Type> infer_pointwise(const Primitive& primitive, Types operands) {
  const Traits::Gives gives = primitive.traits.gives;
  if (gives == Traits::Gives::Unstated) return std::nullopt;
  std::vector<const TensorType*> tensors;
  std::optional<Shape> sizes = Shape();
  Device device = c10::kCPU;
  for (const Type& operand : operands) {
    const TensorType* tensor = operand.tensor();
    if (operand.is(Kind::Complex) || operand.is(Kind::Any)) return std::nullopt;
    if (!tensor) continue;
    sizes = broadcast(*sizes, tensor->sizes);
    if (!sizes || c10::isComplexType(tensor->dtype)) return std::nullopt;
    if (!tensor->device.is_cpu()) device = tensor->device;
    tensors.push_back(tensor);
  }
  const std::optional<DType> dtype = promoted_dtype(operands);
  if (!dtype) return std::nullopt;
  TensorType result{gives == Traits::Gives::Bool ? DType::Bool : *dtype, device, *sizes};
  if (result.has_sizes()) result.strides = result_strides(result.sizes, tensors);
  return result;
}

}  // namespace anf
