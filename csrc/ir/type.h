// What is known about a value before it is computed. Types form a lattice from Never up to Any.
#pragma once

#include "ir/value.h"

namespace anf {

Shape contiguous_strides(const Shape& sizes);

// The dtypes that kernels compute in.
inline bool is_float_or_double(DType dtype) {
  return dtype == DType::Float || dtype == DType::Double;
}

struct TensorType {
  DType dtype = DType::Float;
  Device device = c10::kCPU;
  Shape sizes;  // Any of them may be kUnknown.
  // What ATen is expected to produce. Whoever reads raw memory checks them first.
  std::optional<Shape> strides;

  // Contiguous if every size is known.
  static TensorType dense(DType dtype, Device device, Shape sizes);

  // Dense too, with its dimensions in the order that a tensor with these strides has them.
  static TensorType dense(DType dtype, Device device, Shape sizes, const Shape& model_strides);

  int64_t rank() const { return std::ssize(sizes); }
  bool has_sizes() const;  // None is unknown, though they may have symbols.
  bool is_static() const;  // Every size, and every stride that it has, is a constant.
  Size numel() const { return product_of(sizes); }
  bool is_contiguous() const;
  // Whether the elements fill a block of memory exactly once, in any order of dimensions.
  bool is_dense() const;
  // Equal, apart from the strides of dimensions that hold one element.
  bool same_layout(const TensorType& other) const;
  bool operator==(const TensorType&) const = default;
};

enum class Kind : uint8_t {
  Never,  // No value arrives here, or none has been found yet.
  None,
  Zero,
  Token,
  Bool,
  Int,
  Float,
  Complex,
  Tensor,
  Tuple,
  Function,   // A graph, as the operand that names a body or a rule.
  List,       // Or a closure or an env. Whoever reads an entry declares its type.
  Attribute,  // A string, dtype, device or Object.
  Any,
};

// Immutable, and cheap to copy.
class Type {
 public:
  Type(Kind kind = Kind::Any);
  Type(TensorType tensor);
  static Type of(const Value& constant);
  static Type of_size(const Size& size);  // An int.
  static Type tuple(std::vector<Type> elements);

  Kind kind() const;
  bool is(Kind other) const { return kind() == other; }
  bool is_number() const { return kind() >= Kind::Bool && kind() <= Kind::Complex; }
  // The value, if it is known. A graph is not one: it may capture variables.
  const Value* constant() const;
  // The same, or a value with symbols. A node of this type can be replaced by it.
  const Value* value() const;
  std::optional<int64_t> integer() const;
  Size size() const;  // An int's value, or kUnknown.
  // Appends the symbols in it that aren't listed yet.
  void list_symbols(std::vector<Symbol>& symbols) const;
  const TensorType* tensor() const;
  const std::vector<Type>& elements() const;  // Of a tuple.

  // A gradient that may turn out to be absent at run time.
  bool maybe_zero() const;
  Type or_zero() const;
  Type not_zero() const;

  bool can_have_gradient() const;
  // The type of this type's gradient.
  Type sensitivity() const;

  // The most precise type that covers both.
  Type join(const Type& other) const;

  bool operator==(const Type& other) const;
  size_t hash() const;
  std::string str() const;

 private:
  struct Data;
  explicit Type(Data data);

  std::shared_ptr<const Data> data_;
};

}  // namespace anf
