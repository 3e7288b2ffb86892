// Types at symbolic sizes, for operators whose sizes follow from their family. The host knows each
// operator's dtype and layout, and is quick to tell them for an example with constant sizes.
#include <algorithm>

#include "ops/host.h"
#include "ops/shapes.h"

namespace anf {
namespace {

Type example_of(const Type& type) {
  const auto at_hints = [](Shape& sizes) {
    for (Size& size : sizes) size = size.hint();
  };
  if (type.is(Kind::Tuple)) {
    std::vector<Type> elements = type.elements();
    std::ranges::transform(elements, elements.begin(), example_of);
    return Type::tuple(std::move(elements));
  }
  if (!type.tensor()) return type.size().is_symbolic() ? Type::of(type.size().hint()) : type;
  TensorType tensor = *type.tensor();
  at_hints(tensor.sizes);
  if (tensor.strides) at_hints(*tensor.strides);
  if (!tensor.strides) tensor.strides = contiguous_strides(tensor.sizes);
  return tensor;
}

std::optional<Shape> broadcast_all(Types operands) {
  std::optional<Shape> sizes = Shape();
  for (const Type& operand : operands) {
    if (sizes && operand.tensor()) sizes = broadcast(*sizes, operand.tensor()->sizes);
  }
  return sizes;
}

// x[i, j] with tensors of ints. Their broadcast takes their place, or goes first if they lie apart.
std::optional<Shape> subscripted(const Shape& sizes, Types indices) {
  std::optional<Shape> result = broadcast_all(indices);
  if (!result || indices.size() > sizes.size()) return std::nullopt;
  Shape kept;
  std::optional<size_t> place;
  for (size_t d = 0; d < sizes.size(); ++d) {
    const TensorType* index = d < indices.size() ? indices[d].tensor() : nullptr;
    if (!index) {
      kept.push_back(sizes[d]);
      continue;
    }
    if (index->dtype != DType::Long && index->dtype != DType::Int) return std::nullopt;
    place = place.value_or(kept.size()) == kept.size() ? kept.size() : 0;
  }
  kept.insert(kept.begin() + static_cast<ptrdiff_t>(place.value_or(0)), result->begin(),
              result->end());
  return kept;
}

std::optional<Shape> gathered(const Primitive& primitive, Types x) {
  Shape sizes = x[0].tensor()->sizes;
  if (x[1].is(Kind::Tuple)) return subscripted(sizes, x[1].elements());
  const TensorType* index = x[primitive.position("dim") < 0 ? 1 : 2].tensor();
  if (!index || sizes.empty()) return std::nullopt;
  if (primitive.name == "gather") return index->sizes;
  if (primitive.name == "embedding") {
    sizes.erase(sizes.begin());
    sizes.insert(sizes.begin(), index->sizes.begin(), index->sizes.end());
    return sizes;
  }
  const auto dim = wrap_dim(x[1], std::ssize(sizes));
  if (!dim) return std::nullopt;
  sizes[*dim] = index->numel();
  return sizes;
}

std::optional<Shape> counted(const Primitive& primitive, Types x) {
  const auto bound = [&](const char* name, int64_t otherwise) {
    return primitive.position(name) < 0 ? otherwise : x[primitive.position(name)].size();
  };
  if (primitive.position("steps") >= 0) return Shape{maximum(bound("steps", 0), 0)};
  const Size step = bound("step", 1);
  return Shape{maximum(floor_divide(bound("end", 0) - bound("start", 0) + step - 1, step), 0)};
}

std::optional<Shape> sizes_by_family(const Primitive& primitive, Types x) {
  const TensorType* self = x.empty() ? nullptr : x[0].tensor();
  switch (primitive.traits.family) {
    case Family::Elementwise:
      return broadcast_all(x);
    case Family::Range:
      return counted(primitive, x);
    case Family::Gather:
      return self ? gathered(primitive, x) : std::nullopt;
    case Family::Fill:
      if (primitive.position("size") >= 0) return sizes_in(x[primitive.position("size")]);
      [[fallthrough]];
    case Family::Alike:
      return self ? std::optional(self->sizes) : std::nullopt;
    default:
      return std::nullopt;
  }
}

Type without_sizes(const Type& example) {
  if (const TensorType* tensor = example.tensor()) {
    return TensorType::dense(tensor->dtype, tensor->device, Shape(tensor->rank(), kUnknown));
  }
  if (!example.is(Kind::Tuple)) return example;
  std::vector<Type> elements = example.elements();
  std::ranges::transform(elements, elements.begin(), without_sizes);
  return Type::tuple(std::move(elements));
}

}  // namespace

Type infer_rank(const Primitive& primitive, Types operands, Host& host) {
  const Type given = Type::tuple({operands.begin(), operands.end()});
  const Type examples = example_of(given);
  // Sizes decide the rank of a squeeze, and the length of a list of results.
  if (examples == given || primitive.traits.family == Family::Rearrange) return Kind::Any;
  const Type answer = host.infer(primitive, examples.elements());
  return answer.is(Kind::Tuple) && primitive.results == 1 ? Kind::Any : without_sizes(answer);
}

std::optional<Type> infer_from_example(const Primitive& primitive, Types operands, Host& host) {
  const std::optional<Shape> sizes = sizes_by_family(primitive, operands);
  if (!sizes || std::ranges::none_of(*sizes, &Size::is_symbolic)) return std::nullopt;
  const Type examples = example_of(Type::tuple({operands.begin(), operands.end()}));
  const Type answer = host.infer(primitive, examples.elements());
  const TensorType* example = answer.tensor();
  if (!example || !example->strides ||
      !std::ranges::equal(*sizes, example->sizes, {}, &Size::hint)) {
    return std::nullopt;
  }
  return TensorType::dense(example->dtype, example->device, *sizes, *example->strides);
}

}  // namespace anf
