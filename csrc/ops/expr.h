// Nodes with operators, so that a gradient reads as its formula.
#pragma once

#include "ops/builder.h"

namespace anf {

// A formula met something that it doesn't cover, such as a dimension known only at run time.
class NotCovered : public Unsupported {
  using Unsupported::Unsupported;
};

class Operand;
using Operands = std::initializer_list<Operand>;

// A tensor, a number, or a list of either. The accessors that give plain C++ values throw
// NotCovered if the value isn't known yet. Sizes are Exprs, and fold where they are known.
class Expr {
 public:
  Expr(const Builder& builder, Node* node) : builder_(&builder), node_(node) {}

  const Builder& builder() const { return *builder_; }
  Node* node() const { return node_; }
  const Type& type() const { return node_->type; }

  bool is_none() const { return type().is(Kind::None); }
  bool is_zero() const { return type().is(Kind::Zero); }  // An absent gradient.
  bool is_tensor() const { return type().is(Kind::Tensor); }
  bool is_complex() const;
  bool equals(double number) const;  // Known to be this number.

  int64_t integer() const;
  double real() const;
  bool boolean() const;
  const std::string& text() const;
  std::vector<int64_t> integers() const;

  const TensorType& tensor() const;
  DType dtype() const { return tensor().dtype; }
  Device device() const { return tensor().device; }
  int64_t rank() const { return tensor().rank(); }
  int64_t wrap(int64_t dim) const;  // Counted from the front. A 0-d tensor has a dimension 0.
  Expr size(int64_t dim) const;     // 1 for a 0-d tensor.
  std::vector<Expr> sizes() const;
  Expr numel() const;

  size_t length() const;
  Expr operator[](size_t index) const;
  std::vector<Expr> elements() const;

  // x.call("sum.dim_IntList", {dims, true}) is call("sum.dim_IntList", {x, dims, true}).
  Expr call(std::string_view name, Operands rest = {}) const;

 private:
  const Builder* builder_;
  Node* node_;
};

// An Expr, a constant, or a list. Write a list as List{a, b}.
class Operand {
 public:
  Operand(const Expr& expr);
  Operand(const std::vector<Expr>& list);
  Operand(std::vector<Operand> list);
  Operand(const std::vector<int64_t>& list);
  Operand(const Shape& sizes);
  Operand(const Size& size);
  Operand(const std::vector<bool>& list);
  Operand(None);
  Operand(Zero);
  Operand(bool value);
  Operand(int value);
  Operand(int64_t value);
  Operand(double value);
  Operand(std::complex<double> value);
  Operand(const char* value);
  Operand(DType value);
  Operand(Device value);
  Operand(const Operand&);
  Operand& operator=(const Operand&);
  ~Operand();

  const Builder* builder() const;  // Null if it holds no Expr.
  Expr in(const Builder& builder) const;

 private:
  std::optional<Expr> expr_;
  Value value_;
  std::optional<std::vector<Operand>> list_;
};

using List = std::vector<Operand>;

// Calls a primitive by name. At least one operand must hold an Expr.
Expr call(std::string_view name, Operands operands);

// On tensors and numbers in any mix, with broadcasting. Multiplying by a known 1 gives the operand.
Expr operator+(const Operand& a, const Operand& b);
Expr operator-(const Operand& a, const Operand& b);
Expr operator*(const Operand& a, const Operand& b);
Expr operator/(const Operand& a, const Operand& b);
Expr operator-(const Expr& a);
Expr operator<(const Operand& a, const Operand& b);
Expr operator<=(const Operand& a, const Operand& b);
Expr operator>(const Operand& a, const Operand& b);
Expr operator>=(const Operand& a, const Operand& b);
Expr eq(const Operand& a, const Operand& b);
Expr ne(const Operand& a, const Operand& b);

// Either choice may be a number, which takes the other's dtype.
Expr where(const Expr& condition, const Operand& a, const Operand& b);
Expr conj(const Expr& x);  // Nothing, for a real tensor or number.
Expr cast(const Expr& x, DType dtype);

// With the dtype and device of `like`. They don't read it, so it isn't saved for them.
Expr full(const Operand& sizes, const Operand& value, const Expr& like);
Expr zeros(const Operand& sizes, const Expr& like);
Expr zeros_like(const Expr& like);

// The IR's `view` copies if it must, as reshape does.
Expr reshape(const Expr& x, const Operand& sizes);
Expr expand(const Expr& x, const Operand& sizes);
// Sums over these dimensions. An empty list sums over none.
Expr sum(const Expr& x, const std::vector<int64_t>& dims, bool keepdim = false);
// Undoes the broadcasting of `like` to x's sizes.
Expr sum_to(const Expr& x, const Expr& like);

// The sum of two sensitivities, either of which may be absent.
Expr accumulate(const Expr& a, const Expr& b);
// The sensitivity of `like`, or zeros if it is absent.
Expr materialize(const Expr& sensitivity, const Expr& like);

}  // namespace anf
