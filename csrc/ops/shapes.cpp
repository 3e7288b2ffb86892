#include "ops/shapes.h"

#include <c10/core/MemoryFormat.h>

#include <algorithm>

namespace anf {
namespace {

using Result = std::optional<Type>;

bool agree(const Size& a, const Size& b) { return a == b || !a.constant() || !b.constant(); }

bool is_never_one(const Size& size) { return size == 0 || size.is_at_least(2); }

// What two sizes broadcast to, if that is no error.
std::optional<Size> broadcast_size(const Size& a, const Size& b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  if (!agree(a, b)) return std::nullopt;
  if (b.constant() || (is_never_one(b) && !is_never_one(a))) return b;
  return a == b || is_never_one(a) ? a : kUnknown;
}

// Which dimensions a list names. No list, or an empty one, names all.
std::optional<std::vector<bool>> named_dims(const TensorType& self, const Type* list) {
  if (list && !list->constant()) return std::nullopt;
  if (!list || (list->elements().empty() && !list->is_number()))
    return std::vector<bool>(self.rank(), true);
  std::vector<bool> dims(self.rank());
  for (const Type& dim : list->is_number() ? std::vector{*list} : list->elements()) {
    const auto d = wrap_dim(dim, self.rank());
    if (!d || dims[*d]) return std::nullopt;
    dims[*d] = true;
  }
  return dims;
}

// Of parts with one dtype and up to three dimensions, past which ATen may choose another layout.
Result concatenated(const Primitive& primitive, Types x) {
  const bool is_stack = primitive.name == "stack";
  std::optional<TensorType> whole;
  for (const Type& element : x[0].elements()) {
    const TensorType* part = element.tensor();
    const auto dim = part ? wrap_dim(x[1], part->rank() + (is_stack ? 1 : 0)) : std::nullopt;
    if (!dim || !part->has_sizes()) return std::nullopt;
    TensorType next = *part;
    if (is_stack) next.sizes.insert(next.sizes.begin() + *dim, 1);
    if (whole) {
      if (next.rank() != whole->rank()) return std::nullopt;
      whole->sizes[*dim] = next.sizes[*dim] = whole->sizes[*dim] + next.sizes[*dim];
      if (!std::ranges::equal(next.sizes, whole->sizes, agree) || next.dtype != whole->dtype ||
          next.device != whole->device)
        return {};
    }
    whole = std::move(next);
  }
  if (!whole || (whole->rank() > 3 && std::ranges::none_of(whole->sizes, &Size::is_symbolic)))
    return std::nullopt;
  return TensorType::dense(whole->dtype, whole->device, whole->sizes);
}

Result reduced(const Primitive& primitive, Types x) {
  auto dims = summed_dims(primitive, x);
  if (!dims) dims = searched_dims(primitive, x);
  if (!dims) return std::nullopt;
  const int keepdim = primitive.position("keepdim");
  if (keepdim >= 0 && !x[keepdim].constant()) return std::nullopt;
  const TensorType& self = *x[0].tensor();
  Shape sizes;
  for (size_t d = 0; d < dims->size(); ++d) {
    if (!(*dims)[d]) {
      sizes.push_back(self.sizes[d]);
    } else if (keepdim >= 0 && *x[keepdim].constant() == true) {
      sizes.push_back(1);
    }
  }
  return TensorType::dense(self.dtype, self.device, std::move(sizes));
}

Result product(const Type& a, const Type& b, int64_t left_rank, int64_t right_rank) {
  const TensorType* left = a.tensor();
  const TensorType* right = b.tensor();
  if (!left || !right || left->rank() != left_rank || right->rank() != right_rank) return {};
  if (left->dtype != right->dtype || left->device != right->device) return {};
  if (!agree(left->sizes.back(), right->sizes[right_rank == 3 ? 1 : 0])) return {};
  if (left_rank == 3 && !agree(left->sizes[0], right->sizes[0])) return {};
  Shape sizes(left->sizes.begin(), left->sizes.end() - 1);
  if (right_rank > 1) sizes.push_back(right->sizes.back());
  return TensorType::dense(left->dtype, left->device, std::move(sizes));
}

Result product(const Primitive& primitive, Types x) {
  if (primitive.name == "bmm") return product(x[0], x[1], 3, 3);
  return product(x[0], x[1], 2, primitive.name == "mv" ? 1 : 2);
}

Result addmm(Types x) {
  Result result = product(x[1], x[2], 2, 2);
  const TensorType* addend = x[0].tensor();
  if (!result || !addend) return std::nullopt;
  const TensorType& out = *result->tensor();
  const bool fits = addend->dtype == out.dtype && addend->device == out.device &&
                    addend->rank() <= 2 && broadcast(addend->sizes, out.sizes) == out.sizes;
  return fits ? result : std::nullopt;
}

// Takes what the arguments leave open from `self`, if there is one.
Result factory(const Primitive& primitive, Types x) {
  const auto given = [&]<typename T>(const char* name, const T* otherwise) {
    const Value* value = x[primitive.position(name)].constant();
    return value && value->is<T>() ? value->as<T>() : otherwise;
  };
  const TensorType* self = x[0].tensor();
  const DType* dtype = given("dtype", self ? &self->dtype : nullptr);
  const Device* device = given("device", self ? &self->device : nullptr);
  const auto sizes = sizes_in(x[primitive.position("size")]);
  if (!dtype || !device || !sizes) return std::nullopt;
  return TensorType::dense(*dtype, *device, *sizes);
}

// The first operand's dtype, with the sizes that the second lists.
Result resized(Types x) {
  const TensorType* self = x[0].tensor();
  const auto sizes = sizes_in(x[1]);
  if (!self || !sizes) return std::nullopt;
  return TensorType::dense(self->dtype, self->device, *sizes);
}

// Another tensor like the first operand, if that is contiguous and no option asks for a change.
Result alike(const Primitive& primitive, Types x) {
  const TensorType* self = x[0].tensor();
  if (!self || !self->is_contiguous() || !is_float_or_double(self->dtype)) return std::nullopt;
  const auto differs = [&](const Type& other) {
    return other.tensor() && other.tensor()->rank() > 0 && other.not_zero() != x[0].not_zero();
  };
  if (std::ranges::any_of(x, differs)) return std::nullopt;
  for (const char* option : {"dtype", "layout", "device", "memory_format"}) {
    const int at = primitive.position(option);
    if (at < 0 || x[at].is(Kind::None)) continue;
    const bool is_contiguous =
        x[at].integer() == static_cast<int64_t>(c10::MemoryFormat::Contiguous);
    if (std::string_view(option) != "memory_format" || !is_contiguous) return std::nullopt;
  }
  return *self;
}

Result number_in(Types x) {
  const TensorType* self = x[0].tensor();
  if (!self || c10::isComplexType(self->dtype)) return std::nullopt;
  if (self->dtype == DType::Bool) return Kind::Bool;
  return c10::isFloatingType(self->dtype) ? Kind::Float : Kind::Int;
}

// A changed copy of the first operand.
Result updated(Types x) {
  const TensorType* self = x[0].tensor();
  if (!self) return std::nullopt;
  return self->is_dense() ? *self : TensorType::dense(self->dtype, self->device, self->sizes);
}

}  // namespace

std::optional<int64_t> wrap_dim(const Type& dim, int64_t rank) {
  const auto value = dim.integer();
  if (!value || *value < -rank || *value >= rank) return std::nullopt;
  return *value < 0 ? *value + rank : *value;
}

Size from_front(const Size& index, const Size& size) {
  if (index.is_at_least(0)) return index;
  return Size(-1).is_at_least(index) ? index + size : kUnknown;
}

std::optional<Shape> sizes_in(const Type& list) {
  if (!list.is(Kind::Tuple)) return std::nullopt;
  Shape sizes;
  for (const Type& size : list.elements()) {
    if (!size.is(Kind::Int) || size.integer().value_or(0) < 0) return std::nullopt;
    sizes.push_back(maximum(size.size(), 0));
  }
  return sizes;
}

std::optional<Shape> broadcast(const Shape& a, const Shape& b) {
  Shape sizes = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    Size& size = sizes[sizes.size() - shorter.size() + i];
    const std::optional<Size> both = broadcast_size(size, shorter[i]);
    if (!both) return std::nullopt;
    size = *both;
  }
  return sizes;
}

bool surely_broadcasts(const Shape& from, const Shape& to) {
  const auto fits = [](const Size& a, const Size& b) { return a == 1 || are_same(a, b); };
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(), fits);
}

bool has_valid_sizes(const Primitive& primitive, Types x) {
  const int at = primitive.position("size");
  return at < 0 ||
         std::ranges::all_of(
             x[at].elements(), [](const Type& size) { return size.size().is_at_least(0); });
}

std::optional<std::vector<bool>> summed_dims(const Primitive& primitive, Types x) {
  const Family family = primitive.traits.family;
  if (family != Family::Sum && family != Family::Mean) return std::nullopt;
  const TensorType* self = x[0].tensor();
  if (!self || !c10::isFloatingType(self->dtype) || !x.back().is(Kind::None)) return std::nullopt;
  return named_dims(*self, primitive.position("dim") >= 0 ? &x[1] : nullptr);
}

std::optional<std::vector<bool>> searched_dims(const Primitive& primitive, Types x) {
  const Family family = primitive.traits.family;
  if (family != Family::Largest && family != Family::Smallest) return std::nullopt;
  const TensorType* self = x[0].tensor();
  if (!self || !c10::isFloatingType(self->dtype) || self->numel() == 0) return std::nullopt;
  return named_dims(*self, primitive.position("dim") >= 0 ? &x[1] : nullptr);
}

std::optional<Type> infer_shape(const Primitive& primitive, Types x) {
  switch (primitive.traits.family) {
    case Family::Sum:
    case Family::Mean:
    case Family::Largest:
    case Family::Smallest:
      return reduced(primitive, x);
    case Family::Alike:
      return alike(primitive, x);
    case Family::Fill:
      return primitive.position("size") >= 0 ? factory(primitive, x) : alike(primitive, x);
    case Family::Product:
      return primitive.position("beta") >= 0 ? addmm(x) : product(primitive, x);
    case Family::Concat:
      return concatenated(primitive, x);
    case Family::Embed:
      return resized(x);
    case Family::Scatter:
      return updated(x);
    default:
      if (primitive.name == "sum_to_size") return resized(x);
      return primitive.name == "_local_scalar_dense" ? number_in(x) : std::nullopt;
  }
}

}  // namespace anf
