#include "ops/expr.h"

#include <algorithm>

#include "ops/shapes.h"

namespace anf {
namespace {

[[noreturn]] void not_covered(const Expr& x, const std::string& wanted) {
  throw NotCovered("expected " + wanted + ", but found " + x.type().str(), x.builder().origin);
}

template <typename T>
const T& known(const Expr& x, const char* wanted) {
  const Value* value = x.type().constant();
  if (!value || !value->is<T>()) not_covered(x, wanted);
  return *value->as<T>();
}

const Builder& builder_of(Operands operands) {
  for (const Operand& operand : operands) {
    if (const Builder* builder = operand.builder()) return *builder;
  }
  throw Error("a call needs an Expr among its operands");
}

std::pair<Expr, Expr> both(const Operand& a, const Operand& b) {
  const Builder& builder = builder_of({a, b});
  return {a.in(builder), b.in(builder)};
}

bool is_number(const Expr& x) { return x.type().is_number(); }

// `mirrored` gives the same answer with the operands swapped.
Expr compare(const std::string& name, const std::string& mirrored, const Operand& left,
             const Operand& right) {
  const auto [a, b] = both(left, right);
  if (is_number(a) && is_number(b)) return call("num." + name, {a, b});
  if (is_number(a)) return call(mirrored + ".Scalar", {b, a});
  return call(name + (is_number(b) ? ".Scalar" : ".Tensor"), {a, b});
}

}  // namespace

bool Expr::is_complex() const {
  return is_tensor() ? c10::isComplexType(dtype()) : type().is(Kind::Complex);
}

bool Expr::equals(double number) const {
  return type().constant() && type().constant()->number() == number;
}

int64_t Expr::integer() const { return known<int64_t>(*this, "a known int"); }
bool Expr::boolean() const { return real() != 0; }
const std::string& Expr::text() const { return known<std::string>(*this, "a string"); }

double Expr::real() const {
  const auto number = type().constant() ? type().constant()->number() : std::nullopt;
  if (!number) not_covered(*this, "a known real number");
  return *number;
}

std::vector<int64_t> Expr::integers() const {
  std::vector<int64_t> values;
  for (const Expr& element : elements()) values.push_back(element.integer());
  return values;
}

const TensorType& Expr::tensor() const {
  if (!is_tensor()) not_covered(*this, "a tensor of known rank");
  return *type().tensor();
}

int64_t Expr::wrap(int64_t dim) const {
  const int64_t count = std::max<int64_t>(rank(), 1);
  if (dim < -count || dim >= count) not_covered(*this, "a dimension " + std::to_string(dim));
  return dim < 0 ? dim + count : dim;
}

Expr Expr::size(int64_t dim) const {
  return rank() == 0 ? Operand(1).in(builder()) : call("size", {wrap(dim)});
}

std::vector<Expr> Expr::sizes() const {
  std::vector<Expr> result;
  for (int64_t d = 0; d < rank(); ++d) result.push_back(size(d));
  return result;
}

Expr Expr::numel() const {
  Expr count = Operand(1).in(builder());
  for (const Expr& size : sizes()) count = count * size;
  return count;
}

size_t Expr::length() const {
  if (!type().is(Kind::Tuple)) not_covered(*this, "a list");
  return type().elements().size();
}

Expr Expr::operator[](size_t index) const {
  if (type().is(Kind::Tuple) && index >= length()) not_covered(*this, "a longer list");
  return {builder(), builder().item(node_, index)};
}

std::vector<Expr> Expr::elements() const {
  std::vector<Expr> result;
  for (size_t i = 0; i < length(); ++i) result.push_back((*this)[i]);
  return result;
}

Expr Expr::call(std::string_view name, Operands rest) const {
  Nodes nodes = {node_};
  for (const Operand& operand : rest) nodes.push_back(operand.in(builder()).node());
  return {builder(), builder().call(name, std::move(nodes))};
}

Operand::Operand(const Expr& expr) : expr_(expr) {}
Operand::Operand(const std::vector<Expr>& list) : list_(List(list.begin(), list.end())) {}
Operand::Operand(List list) : list_(std::move(list)) {}
Operand::Operand(const std::vector<int64_t>& list) : value_(list) {}
Operand::Operand(const Shape& sizes) : value_(sizes) {}
Operand::Operand(const Size& size) : value_(size) {}
Operand::Operand(const std::vector<bool>& list) : value_(Value::Tuple(list.begin(), list.end())) {}
Operand::Operand(None) {}
Operand::Operand(Zero) : value_(Zero{}) {}
Operand::Operand(bool value) : value_(value) {}
Operand::Operand(int value) : value_(value) {}
Operand::Operand(int64_t value) : value_(value) {}
Operand::Operand(double value) : value_(value) {}
Operand::Operand(std::complex<double> value) : value_(value) {}
Operand::Operand(const char* value) : value_(value) {}
Operand::Operand(DType value) : value_(value) {}
Operand::Operand(Device value) : value_(value) {}
Operand::Operand(const Operand&) = default;
Operand& Operand::operator=(const Operand&) = default;
Operand::~Operand() = default;

const Builder* Operand::builder() const {
  if (expr_) return &expr_->builder();
  if (!list_) return nullptr;
  const auto found = std::ranges::find_if(*list_, &Operand::builder);
  return found == list_->end() ? nullptr : found->builder();
}

Expr Operand::in(const Builder& builder) const {
  if (expr_) return {builder, expr_->node()};
  if (!list_) return {builder, builder.constant(value_)};
  Nodes elements;
  for (const Operand& element : *list_) elements.push_back(element.in(builder).node());
  return {builder, builder.tuple(std::move(elements))};
}

Expr call(std::string_view name, Operands operands) {
  const Builder& builder = builder_of(operands);
  Nodes nodes;
  for (const Operand& operand : operands) nodes.push_back(operand.in(builder).node());
  return {builder, builder.call(name, std::move(nodes))};
}

Expr operator+(const Operand& left, const Operand& right) {
  const auto [a, b] = both(left, right);
  if (!is_number(a)) return call("add.Tensor", {a, b});
  return is_number(b) ? call("num.add", {a, b}) : call("add.Tensor", {b, a});
}

Expr operator-(const Operand& left, const Operand& right) {
  const auto [a, b] = both(left, right);
  if (!is_number(a)) return call("sub.Tensor", {a, b});
  return is_number(b) ? call("num.sub", {a, b}) : call("rsub.Scalar", {b, a});
}

Expr operator*(const Operand& left, const Operand& right) {
  const auto [a, b] = both(left, right);
  if (is_number(a) && is_number(b)) return call("num.mul", {a, b});
  if (is_number(a)) return b * a;
  // A float turns an integer tensor into a floating one, even if it is 1.
  return b.equals(1) && a.type().can_have_gradient() ? a : call("mul.Tensor", {a, b});
}

Expr operator/(const Operand& left, const Operand& right) {
  const auto [a, b] = both(left, right);
  if (!is_number(a)) return call("div.Tensor", {a, b});
  return is_number(b) ? call("num.div", {a, b}) : b.call("reciprocal") * a;
}

Expr operator-(const Expr& a) {
  const Value* value = a.type().constant();
  const auto* complex = value ? value->as<std::complex<double>>() : nullptr;
  if (complex) return Operand(-*complex).in(a.builder());
  return a.call(is_number(a) ? "num.neg" : "neg");
}

Expr operator<(const Operand& a, const Operand& b) { return compare("lt", "gt", a, b); }
Expr operator<=(const Operand& a, const Operand& b) { return compare("le", "ge", a, b); }
Expr operator>(const Operand& a, const Operand& b) { return b < a; }
Expr operator>=(const Operand& a, const Operand& b) { return b <= a; }
Expr eq(const Operand& a, const Operand& b) { return compare("eq", "eq", a, b); }
Expr ne(const Operand& a, const Operand& b) { return compare("ne", "ne", a, b); }

Expr where(const Expr& condition, const Operand& if_true, const Operand& if_false) {
  const Expr a = if_true.in(condition.builder());
  const Expr b = if_false.in(condition.builder());
  if (is_number(condition)) return call("switch", {condition, a, b});
  if (a.is_zero() || b.is_zero()) return a.is_zero() ? a : b;
  return call("where.self", {condition, is_number(a) ? full(List(), a, b) : a,
                             is_number(b) ? full(List(), b, a) : b});
}

Expr conj(const Expr& x) {
  if (!x.is_complex()) return x;
  if (x.is_tensor()) return x.call("conj_physical");
  return Operand(std::conj(known<std::complex<double>>(x, "a known number"))).in(x.builder());
}

Expr cast(const Expr& x, DType dtype) {
  return x.is_zero() || (x.is_tensor() && x.dtype() == dtype) ? x : x.call("_to_copy", {dtype});
}

Expr full(const Operand& sizes, const Operand& value, const Expr& like) {
  return call("full", {sizes.in(like.builder()), value, like.dtype(), None{}, like.device()});
}

Expr zeros(const Operand& sizes, const Expr& like) { return full(sizes, 0, like); }
Expr zeros_like(const Expr& like) { return zeros(like.sizes(), like); }

Expr reshape(const Expr& x, const Operand& sizes) { return x.call("view", {sizes}); }
Expr expand(const Expr& x, const Operand& sizes) { return x.call("expand", {sizes}); }

Expr sum(const Expr& x, const std::vector<int64_t>& dims, bool keepdim) {
  return dims.empty() ? x : x.call("sum.dim_IntList", {dims, keepdim});
}

// Whether x was made as zeros of like's sizes, with a part filled in.
static bool is_sized_like(const Node* x, const Node* like) {
  if (!x->calls(Family::Embed)) return false;
  const Node* sizes = x->operand(1);
  const TensorType* type = like->type.tensor();
  if (!type || !sizes->calls(Op::Tuple) || std::ssize(sizes->operands()) != type->rank())
    return false;
  for (int64_t d = 0; d < type->rank(); ++d) {
    const Node* size = sizes->operand(d);
    const bool is_read =
        size->calls(Op::Size) && size->operand(0) == like && size->operand(1)->type.integer() == d;
    if (!is_read && !are_same(size->type.size(), type->sizes[d])) return false;
  }
  return true;
}

Expr sum_to(const Expr& x, const Expr& like) {
  if (is_sized_like(x.node(), like.node())) return x;
  if (x.is_zero()) return x;
  const auto is_decided = [](const TensorType& from, const TensorType& to) {
    return (from.is_static() && to.is_static()) || surely_broadcasts(from.sizes, to.sizes);
  };
  if (!x.is_tensor() || !is_decided(like.tensor(), x.tensor())) {
    return x.call("sum_to_size", {like.sizes()});
  }
  const Shape& sizes = x.tensor().sizes;
  const Shape& wanted = like.tensor().sizes;
  if (sizes == wanted) return x;
  const int64_t added = x.rank() - like.rank();
  std::vector<int64_t> dims;
  for (int64_t d = 0; d < x.rank(); ++d) {
    if (added >= 0 && d >= added && wanted[d - added] == sizes[d]) continue;
    if (added < 0 || (d >= added && wanted[d - added] != 1)) break;
    dims.push_back(d);
  }
  const Expr total = sum(x, dims, added == 0);
  return total.tensor().sizes == wanted ? total : reshape(total, like.sizes());
}

Expr accumulate(const Expr& a, const Expr& b) {
  if (a.is_zero() || b.is_zero()) return a.is_zero() ? b : a;
  return call("accumulate", {a, b});
}

Expr materialize(const Expr& sensitivity, const Expr& like) {
  if (!sensitivity.type().maybe_zero()) return sensitivity;
  if (sensitivity.is_zero()) return zeros_like(like);
  return call("materialize", {sensitivity, expand(zeros(List(), like), like.sizes())});
}

}  // namespace anf
