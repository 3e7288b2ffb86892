#include "ir/type.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

namespace anf {

namespace {

// As ATen does, strides count an empty dimension as 1. One with symbols is empty only in a tensor
// whose strides don't matter.
Size stride_past(const Size& stride, const Size& size) {
  return size == 0 ? stride : stride * size;
}

}  // namespace

Shape contiguous_strides(const Shape& sizes) {
  Shape strides(sizes.size());
  Size step = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    strides[d] = step;
    step = stride_past(step, sizes[d]);
  }
  return strides;
}

TensorType TensorType::dense(DType dtype, Device device, Shape sizes) {
  TensorType type{dtype, device, std::move(sizes), std::nullopt};
  if (type.has_sizes()) type.strides = contiguous_strides(type.sizes);
  return type;
}

TensorType TensorType::dense(DType dtype, Device device, Shape sizes, const Shape& model_strides) {
  TensorType type = dense(dtype, device, std::move(sizes));
  if (!type.strides) return type;
  std::vector<size_t> order(type.sizes.size());  // Innermost first.
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(
      order, {}, [&](size_t d) { return std::pair(model_strides[d].hint(), type.sizes[d] != 1); });
  Size step = 1;
  for (const size_t d : order) {
    (*type.strides)[d] = step;
    step = stride_past(step, type.sizes[d]);
  }
  return type;
}

bool TensorType::has_sizes() const {
  // The product of many sums may be too long to write down, and then so is a stride.
  return std::ranges::none_of(sizes, &Size::is_unknown) &&
         (std::ranges::count_if(sizes, &Size::is_symbolic) < 2 || !numel().is_unknown());
}

bool TensorType::is_static() const {
  const auto is_constant = [](const Size& size) { return size.constant().has_value(); };
  return std::ranges::all_of(sizes, is_constant) &&
         (!strides || std::ranges::all_of(*strides, is_constant));
}

bool TensorType::is_contiguous() const {
  if (!strides) return false;
  Size step = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    if (sizes[d] != 1 && !are_same((*strides)[d], step)) return false;
    step = stride_past(step, sizes[d]);
  }
  return true;
}

bool TensorType::is_dense() const {
  if (!strides) return false;
  std::vector<size_t> left;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1) left.push_back(d);
  }
  for (Size step = 1; !left.empty();) {
    const auto next = std::ranges::find_if(left, [&](size_t d) { return (*strides)[d] == step; });
    if (next == left.end()) return false;
    step = step * sizes[*next];
    left.erase(next);
  }
  return true;
}

bool TensorType::same_layout(const TensorType& other) const {
  if (!strides || !other.strides) return false;
  if (dtype != other.dtype || device != other.device || sizes != other.sizes) return false;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1 && (*strides)[d] != (*other.strides)[d]) return false;
  }
  return true;
}

struct Type::Data {
  Kind kind = Kind::Any;
  bool maybe_zero = false;
  std::optional<Value> constant;
  bool is_symbolic = false;  // Of the constant.
  TensorType tensor;
  std::vector<Type> elements;
  size_t hash = 0;
};

Type::Type(Data data) {
  size_t hash = mix(static_cast<size_t>(data.kind), data.maybe_zero);
  if (data.constant) hash = mix(hash, data.constant->hash());
  data.is_symbolic = data.constant && data.constant->is_symbolic();
  hash = mix(hash, static_cast<size_t>(data.tensor.dtype));
  for (const Size& size : data.tensor.sizes) hash = mix(hash, size.hash());
  for (const Type& element : data.elements) hash = mix(hash, element.hash());
  data.hash = hash;
  data_ = std::make_shared<const Data>(std::move(data));
}

Type::Type(Kind kind) {
  static const std::vector<Type> plain = [] {
    std::vector<Type> types;
    for (int code = 0; code <= static_cast<int>(Kind::Any); ++code) {
      Data data{.kind = static_cast<Kind>(code)};
      if (data.kind == Kind::None) data.constant = None{};
      if (data.kind == Kind::Zero) data.constant = Zero{};
      data.maybe_zero = data.kind == Kind::Zero || data.kind == Kind::Any;
      types.push_back(Type(std::move(data)));
    }
    return types;
  }();
  data_ = plain[static_cast<size_t>(kind)].data_;
}

Type::Type(TensorType tensor) : Type(Data{.kind = Kind::Tensor, .tensor = std::move(tensor)}) {}

Type Type::of(const Value& constant) {
  if (constant.is<None>()) return Kind::None;
  if (constant.is<Zero>()) return Kind::Zero;
  // A token has no known value, or the effects that it orders would be folded away.
  if (constant.is<Token>()) return Kind::Token;
  if (constant.is<Graph*>()) return Kind::Function;
  if (const auto* values = constant.tuple()) {
    std::vector<Type> elements;
    for (const Value& value : *values) elements.push_back(of(value));
    return tuple(std::move(elements));
  }
  Kind kind = Kind::Attribute;
  if (constant.is<bool>()) kind = Kind::Bool;
  if (constant.is<int64_t>() || constant.is<Size>()) kind = Kind::Int;
  if (constant.is<double>()) kind = Kind::Float;
  if (constant.is<std::complex<double>>()) kind = Kind::Complex;
  return Type(Data{.kind = kind, .constant = constant});
}

Type Type::of_size(const Size& size) { return size.is_unknown() ? Kind::Int : of(size); }

Type Type::tuple(std::vector<Type> elements) {
  Data data{.kind = Kind::Tuple, .elements = std::move(elements)};
  if (std::ranges::all_of(data.elements, [](const Type& type) { return type.value(); })) {
    Value::Tuple values;
    for (const Type& element : data.elements) values.push_back(*element.value());
    data.constant = std::move(values);
  }
  return Type(std::move(data));
}

Kind Type::kind() const { return data_->kind; }
const Value* Type::constant() const { return data_->is_symbolic ? nullptr : value(); }
const Value* Type::value() const { return data_->constant ? &*data_->constant : nullptr; }
const TensorType* Type::tensor() const { return is(Kind::Tensor) ? &data_->tensor : nullptr; }
const std::vector<Type>& Type::elements() const { return data_->elements; }
bool Type::maybe_zero() const { return data_->maybe_zero; }
size_t Type::hash() const { return data_->hash; }

std::optional<int64_t> Type::integer() const {
  const auto* value = constant() ? constant()->as<int64_t>() : nullptr;
  return value ? std::optional(*value) : std::nullopt;
}

Size Type::size() const {
  if (const auto known = integer()) return *known;
  return value() && value()->is<Size>() ? *value()->as<Size>() : kUnknown;
}

void Type::list_symbols(std::vector<Symbol>& symbols) const {
  size().list_symbols(symbols);
  for (const Type& element : elements()) element.list_symbols(symbols);
  for (const Size& size : data_->tensor.sizes) size.list_symbols(symbols);
  if (!data_->tensor.strides) return;
  for (const Size& stride : *data_->tensor.strides) stride.list_symbols(symbols);
}

Type Type::or_zero() const {
  if (maybe_zero()) return *this;
  if (is(Kind::Never)) return Kind::Zero;
  Data data = *data_;
  data.maybe_zero = true;
  data.constant.reset();
  return Type(std::move(data));
}

Type Type::not_zero() const {
  if (!maybe_zero() || is(Kind::Any)) return *this;
  if (is(Kind::Zero)) return Kind::Never;
  Data data = *data_;
  data.maybe_zero = false;
  return Type(std::move(data));
}

bool Type::can_have_gradient() const {
  if (const auto* type = tensor()) {
    return c10::isFloatingType(type->dtype) || c10::isComplexType(type->dtype);
  }
  if (is(Kind::Tuple)) return std::ranges::any_of(elements(), &Type::can_have_gradient);
  return is(Kind::List) || is(Kind::Any);
}

Type Type::sensitivity() const {
  if (!can_have_gradient()) return Kind::Zero;
  if (const auto* type = tensor()) {
    return Type(TensorType::dense(type->dtype, type->device, type->sizes)).or_zero();
  }
  if (is(Kind::List)) return or_zero();
  if (!is(Kind::Tuple)) return *this;
  std::vector<Type> parts;
  for (const Type& element : elements()) parts.push_back(element.sensitivity());
  return tuple(std::move(parts)).or_zero();
}

Type Type::join(const Type& other) const {
  if (*this == other || other.is(Kind::Never)) return *this;
  if (is(Kind::Never)) return other;
  if (is(Kind::Zero)) return other.or_zero();
  if (other.is(Kind::Zero)) return or_zero();
  if (kind() != other.kind()) return Kind::Any;

  Data data{.kind = kind(), .maybe_zero = maybe_zero() || other.maybe_zero()};
  if (const auto* mine = tensor()) {
    const TensorType& theirs = other.data_->tensor;
    if (mine->dtype != theirs.dtype || mine->device != theirs.device) return Kind::Any;
    if (mine->rank() != theirs.rank()) return Kind::Any;
    Shape sizes = mine->sizes;
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (sizes[d] != theirs.sizes[d]) sizes[d] = kUnknown;
    }
    // Strides are only an expectation, so where they disagree the usual ones will do.
    data.tensor =
        mine->same_layout(theirs) ? *mine : TensorType::dense(mine->dtype, mine->device, sizes);
  }
  if (elements().size() != other.elements().size()) return Kind::Any;
  for (size_t i = 0; i < elements().size(); ++i) {
    data.elements.push_back(elements()[i].join(other.elements()[i]));
  }
  return Type(std::move(data));
}

bool Type::operator==(const Type& other) const {
  const Data& mine = *data_;
  const Data& theirs = *other.data_;
  return &mine == &theirs ||
         (mine.hash == theirs.hash && mine.kind == theirs.kind &&
          mine.maybe_zero == theirs.maybe_zero && mine.constant == theirs.constant &&
          mine.tensor == theirs.tensor && mine.elements == theirs.elements);
}

std::string Type::str() const {
  static constexpr std::array kNames = {"never", "none",  "zero",      "token", "bool",
                                        "int",   "float", "complex",   "",      "",
                                        "fn",    "list",  "attribute", "any"};
  const auto dims = [](const Shape& shape) {
    return comma_separated(shape, std::mem_fn(&Size::str));
  };
  std::string text = kNames[static_cast<size_t>(kind())];
  if (size().is_symbolic()) text = value()->str();
  if (is(Kind::Tuple)) text = tuple_text(elements(), [](const Type& type) { return type.str(); });
  if (const auto* type = tensor()) {
    text = dtype_name(type->dtype) + "[" + dims(type->sizes) + "]";
    if (type->strides && !type->is_contiguous()) text += "<" + dims(*type->strides) + ">";
    if (!type->device.is_cpu()) text += "@" + type->device.str();
  }
  return maybe_zero() && !is(Kind::Zero) && !is(Kind::Any) ? text + "?" : text;
}

}  // namespace anf
