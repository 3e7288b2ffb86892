#include "ops/shapes.h"

#include <c10/core/MemoryFormat.h>

#include <unordered_map>

namespace anf {
namespace {

using Result = std::optional<Type>;

bool agree(int64_t a, int64_t b) { return a == b || a == kUnknown || b == kUnknown; }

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
Result joined(const Primitive& primitive, Types x) {
  const bool is_stack = primitive.name == "stack";
  std::optional<TensorType> whole;
  for (const Type& element : x[0].elements()) {
    const TensorType* part = element.tensor();
    const auto dim = part ? wrap_dim(x[1], part->rank() + (is_stack ? 1 : 0)) : std::nullopt;
    if (!dim || !part->is_static()) return std::nullopt;
    TensorType next = *part;
    if (is_stack) next.sizes.insert(next.sizes.begin() + *dim, 1);
    if (whole) {
      if (next.rank() != whole->rank()) return std::nullopt;
      whole->sizes[*dim] = next.sizes[*dim] += whole->sizes[*dim];
      if (next.sizes != whole->sizes || next.dtype != whole->dtype || next.device != whole->device)
        return {};
    }
    whole = std::move(next);
  }
  if (!whole || whole->rank() > 3) return std::nullopt;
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

Result addmm(const Primitive&, Types x) {
  Result result = product(x[1], x[2], 2, 2);
  const TensorType* addend = x[0].tensor();
  if (!result || !addend) return std::nullopt;
  const TensorType& out = *result->tensor();
  const bool fits = addend->dtype == out.dtype && addend->device == out.device &&
                    broadcast(addend->sizes, out.sizes) == out.sizes;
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
Result resized(const Primitive&, Types x) {
  const TensorType* self = x[0].tensor();
  const auto sizes = sizes_in(x[1]);
  if (!self || !sizes) return std::nullopt;
  return TensorType::dense(self->dtype, self->device, *sizes);
}

// Another tensor like the first operand, if that is contiguous and no option asks for a change.
Result alike(const Primitive& primitive, Types x) {
  const TensorType* self = x[0].tensor();
  if (!self || !self->is_contiguous() || !is_float_or_double(self->dtype)) return std::nullopt;
  for (const char* option : {"dtype", "layout", "device", "memory_format"}) {
    const int at = primitive.position(option);
    if (at < 0 || x[at].is(Kind::None)) continue;
    const bool is_contiguous =
        x[at].integer() == static_cast<int64_t>(c10::MemoryFormat::Contiguous);
    if (std::string_view(option) != "memory_format" || !is_contiguous) return std::nullopt;
  }
  return *self;
}

Result number_in(const Primitive&, Types x) {
  const TensorType* self = x[0].tensor();
  if (!self || c10::isComplexType(self->dtype)) return std::nullopt;
  if (self->dtype == DType::Bool) return Kind::Bool;
  return c10::isFloatingType(self->dtype) ? Kind::Float : Kind::Int;
}

// A changed copy of the first operand.
Result updated(const Primitive&, Types x) {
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

std::optional<Shape> sizes_in(const Type& list) {
  if (!list.is(Kind::Tuple)) return std::nullopt;
  Shape sizes;
  for (const Type& size : list.elements()) {
    if (!size.is(Kind::Int) || size.integer().value_or(0) < 0) return std::nullopt;
    sizes.push_back(size.integer().value_or(kUnknown));
  }
  return sizes;
}

std::optional<Shape> broadcast(const Shape& a, const Shape& b) {
  Shape sizes = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& size = sizes[sizes.size() - shorter.size() + i];
    if (shorter[i] == 1) continue;
    if (size != 1 && !agree(size, shorter[i])) return std::nullopt;
    if (size == 1 || size == kUnknown) size = shorter[i];
  }
  return sizes;
}

std::optional<std::vector<bool>> summed_dims(const Primitive& primitive, Types x) {
  const bool listed = primitive.name == "sum.dim_IntList" || primitive.name == "mean.dim";
  if (!listed && primitive.name != "sum" && primitive.name != "mean") return std::nullopt;
  const TensorType* self = x[0].tensor();
  if (!self || !c10::isFloatingType(self->dtype) || !x.back().is(Kind::None)) return std::nullopt;
  return named_dims(*self, listed ? &x[1] : nullptr);
}

std::optional<std::vector<bool>> searched_dims(const Primitive& primitive, Types x) {
  const bool listed = primitive.name == "amax" || primitive.name == "amin";
  if (!listed && primitive.name != "max" && primitive.name != "min") return std::nullopt;
  const TensorType* self = x[0].tensor();
  if (!self || !c10::isFloatingType(self->dtype) || self->numel() <= 0) return std::nullopt;
  return named_dims(*self, listed ? &x[1] : nullptr);
}

std::optional<Type> infer_shape(const Primitive& primitive, Types operands) {
  static const std::unordered_map<std::string_view, Result (*)(const Primitive&, Types)> table = {
      {"sum", reduced},
      {"sum.dim_IntList", reduced},
      {"mean", reduced},
      {"mean.dim", reduced},
      {"amax", reduced},
      {"amin", reduced},
      {"max", reduced},
      {"min", reduced},
      {"_local_scalar_dense", number_in},
      {"clone", alike},
      {"zeros_like", alike},
      {"ones_like", alike},
      {"flip", alike},
      {"triu", alike},
      {"cumsum", alike},
      {"_softmax", alike},
      {"_log_softmax", alike},
      {"cat", joined},
      {"stack", joined},
      {"mm", [](const Primitive&, Types x) { return product(x[0], x[1], 2, 2); }},
      {"bmm", [](const Primitive&, Types x) { return product(x[0], x[1], 3, 3); }},
      {"mv", [](const Primitive&, Types x) { return product(x[0], x[1], 2, 1); }},
      {"addmm", addmm},
      {"zeros", factory},
      {"ones", factory},
      {"full", factory},
      {"new_zeros", factory},
      {"new_ones", factory},
      {"new_full", factory},
      {"sum_to_size", resized},
      {"slice_backward", resized},
      {"select_backward", resized},
      {"copy", updated},
      {"index_put", updated},
      {"index_add", updated},
      {"scatter_add", updated},
      {"slice_scatter", updated},
      {"select_scatter", updated},
  };
  const auto found = table.find(primitive.name);
  return found == table.end() ? std::nullopt : found->second(primitive, operands);
}

}  // namespace anf
