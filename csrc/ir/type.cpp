#include "ir/type.h"

#include <algorithm>
#include <array>

namespace anf {

Shape contiguous_strides(const Shape& sizes) {
  Shape strides(sizes.size());
  int64_t step = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    strides[d] = step;
    step *= std::max<int64_t>(sizes[d], 1);
  }
  return strides;
}

TensorType TensorType::dense(DType dtype, Device device, Shape sizes) {
  TensorType type{dtype, device, std::move(sizes), std::nullopt};
  if (type.is_static()) type.strides = contiguous_strides(type.sizes);
  return type;
}

bool TensorType::is_static() const { return std::ranges::find(sizes, kUnknown) == sizes.end(); }

int64_t TensorType::numel() const {
  if (!is_static()) return kUnknown;
  int64_t count = 1;
  for (int64_t size : sizes) count *= size;
  return count;
}

bool TensorType::is_contiguous() const {
  if (!strides || !is_static()) return false;
  int64_t step = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    if (sizes[d] != 1 && (*strides)[d] != step) return false;
    step *= std::max<int64_t>(sizes[d], 1);
  }
  return true;
}

bool TensorType::is_dense() const {
  if (!strides) return false;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1) dims.emplace_back((*strides)[d], sizes[d]);
  }
  std::ranges::sort(dims);
  int64_t step = 1;
  for (auto [stride, size] : dims) {
    if (stride != step) return false;
    step *= size;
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
  TensorType tensor;
  std::vector<Type> elements;
  std::vector<Graph*> graphs;  // Sorted.
  size_t hash = 0;
};

Type::Type(Data data) {
  size_t hash = mix(static_cast<size_t>(data.kind), data.maybe_zero);
  if (data.constant) hash = mix(hash, data.constant->hash());
  hash = mix(hash, static_cast<size_t>(data.tensor.dtype));
  for (int64_t size : data.tensor.sizes) hash = mix(hash, size);
  for (const Type& element : data.elements) hash = mix(hash, element.hash());
  for (const Graph* graph : data.graphs) hash = mix(hash, std::hash<const Graph*>()(graph));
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
  if (const auto* graph = constant.as<Graph*>()) {
    return Type(Data{.kind = Kind::Function, .graphs = {*graph}});
  }
  if (const auto* values = constant.tuple()) {
    std::vector<Type> elements;
    for (const Value& value : *values) elements.push_back(of(value));
    return tuple(std::move(elements));
  }
  Kind kind = Kind::Attribute;
  if (constant.is<bool>()) kind = Kind::Bool;
  if (constant.is<int64_t>()) kind = Kind::Int;
  if (constant.is<double>()) kind = Kind::Float;
  if (constant.is<std::complex<double>>()) kind = Kind::Complex;
  return Type(Data{.kind = kind, .constant = constant});
}

Type Type::tuple(std::vector<Type> elements) {
  Data data{.kind = Kind::Tuple, .elements = std::move(elements)};
  if (std::ranges::all_of(data.elements, [](const Type& type) { return type.constant(); })) {
    Value::Tuple values;
    for (const Type& element : data.elements) values.push_back(*element.constant());
    data.constant = std::move(values);
  }
  return Type(std::move(data));
}

Type Type::returning(Type result) {
  return Type(Data{.kind = Kind::Function, .elements = {std::move(result)}});
}

Kind Type::kind() const { return data_->kind; }
const Value* Type::constant() const { return data_->constant ? &*data_->constant : nullptr; }
const TensorType* Type::tensor() const { return is(Kind::Tensor) ? &data_->tensor : nullptr; }
const std::vector<Type>& Type::elements() const { return data_->elements; }
const std::vector<Graph*>& Type::graphs() const { return data_->graphs; }
bool Type::maybe_zero() const { return data_->maybe_zero; }
size_t Type::hash() const { return data_->hash; }

std::optional<int64_t> Type::integer() const {
  const auto* value = constant() ? constant()->as<int64_t>() : nullptr;
  return value ? std::optional(*value) : std::nullopt;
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
  return is(Kind::Function) || is(Kind::Env) || is(Kind::List) || is(Kind::Any);
}

bool Type::holds_function() const {
  return is(Kind::Function) || std::ranges::any_of(elements(), &Type::holds_function);
}

Type Type::sensitivity() const {
  if (!can_have_gradient()) return Kind::Zero;
  if (const auto* type = tensor()) {
    return Type(TensorType::dense(type->dtype, type->device, type->sizes)).or_zero();
  }
  if (is(Kind::List)) return or_zero();
  if (!is(Kind::Tuple)) return is(Kind::Any) ? *this : Type(Kind::Env).or_zero();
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
  std::ranges::set_union(graphs(), other.graphs(), std::back_inserter(data.graphs));
  if (elements().size() == other.elements().size()) {
    for (size_t i = 0; i < elements().size(); ++i) {
      data.elements.push_back(elements()[i].join(other.elements()[i]));
    }
  } else if (is(Kind::Function)) {
    data.elements = elements().empty() ? other.elements() : elements();
  } else {
    return Kind::Any;
  }
  return Type(std::move(data));
}

bool Type::operator==(const Type& other) const {
  const Data& mine = *data_;
  const Data& theirs = *other.data_;
  return &mine == &theirs || (mine.hash == theirs.hash && mine.kind == theirs.kind &&
                              mine.maybe_zero == theirs.maybe_zero &&
                              mine.constant == theirs.constant && mine.tensor == theirs.tensor &&
                              mine.elements == theirs.elements && mine.graphs == theirs.graphs);
}

std::string Type::str() const {
  static constexpr std::array kNames = {"never", "none",  "zero",    "token",     "bool",
                                        "int",   "float", "complex", "",          "",
                                        "fn",    "env",   "list",    "attribute", "any"};
  const auto dims = [](const Shape& shape) {
    return comma_separated(shape, [](int64_t n) { return n < 0 ? "?" : std::to_string(n); });
  };
  std::string text = kNames[static_cast<size_t>(kind())];
  if (is(Kind::Tuple)) text = tuple_text(elements(), [](const Type& type) { return type.str(); });
  if (const auto* type = tensor()) {
    text = dtype_name(type->dtype) + "[" + dims(type->sizes) + "]";
    if (type->strides && !type->is_contiguous()) text += "<" + dims(*type->strides) + ">";
    if (!type->device.is_cpu()) text += "@" + type->device.str();
  }
  return maybe_zero() && !is(Kind::Zero) && !is(Kind::Any) ? text + "?" : text;
}

}  // namespace anf
