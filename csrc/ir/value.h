// Compile-time constants. Tensors are never constants: they arrive as parameters.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <complex>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/size.h"

namespace anf {

struct Graph;
struct Primitive;

using DType = c10::ScalarType;
using Device = c10::Device;

struct None {};
struct Zero {};   // An absent gradient, of any type.
struct Token {};  // The start of a chain of effects.

// A constant that only a later layer understands, such as a meta graph. Equal only to itself.
class Object {
 public:
  virtual ~Object() = default;
  virtual std::string name() const = 0;
};

class Value {
 public:
  using Tuple = std::vector<Value>;

  // Implicit, so that an operand can be written as a literal.
  Value();
  Value(None);
  Value(Zero);
  Value(Token);
  Value(bool value);
  Value(int value);
  Value(int64_t value);
  Value(double value);
  Value(std::complex<double> value);
  Value(const char* value);
  Value(std::string value);
  Value(DType value);
  Value(Device value);
  Value(Tuple elements);
  Value(const std::vector<int64_t>& elements);
  Value(const Size& size);  // An int, unless it has symbols. It must not be unknown.
  Value(const Shape& sizes);
  Value(const Primitive* primitive);
  Value(Graph* graph);
  Value(std::shared_ptr<const Object> object);

  // Out of line, which saves every other file from instantiating the variant's visitors.
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  template <typename T>
  const T* as() const {
    return std::get_if<T>(&data_);
  }
  template <typename T>
  bool is() const {
    return as<T>() != nullptr;
  }
  const Tuple* tuple() const;
  template <typename T = Object>
  std::shared_ptr<const T> object() const {
    const auto* held = as<std::shared_ptr<const Object>>();
    return held ? std::dynamic_pointer_cast<const T>(*held) : nullptr;
  }
  // A bool, int or float, as a float.
  std::optional<double> number() const;

  // Whether it is, or holds, a size with symbols: the same throughout a run, but not known yet.
  bool is_symbolic() const;

  // Floats compare by their bits, so 0.0 differs from -0.0 and NaN equals itself.
  bool operator==(const Value& other) const;
  size_t hash() const;
  std::string str() const;

 private:
  std::variant<None, Zero, Token, bool, int64_t, double, std::complex<double>, std::string, DType,
               Device, std::shared_ptr<const Tuple>, const Primitive*, Graph*,
               std::shared_ptr<const Object>, Size>
      data_;
};

// For unordered containers of anything with a hash() method.
struct Hash {
  template <typename T>
  size_t operator()(const T& value) const {
    return value.hash();
  }
};

constexpr size_t mix(size_t seed, size_t value) {
  return (seed ^ value) * 0x9e3779b97f4a7c15U + (seed >> 29U);
}

std::string dtype_name(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

// "a, b", from each item's text.
template <typename Items, typename Text>
std::string comma_separated(const Items& items, Text text) {
  std::string result;
  for (const auto& item : items) result += (result.empty() ? "" : ", ") + text(item);
  return result;
}

// "(a, b)", "(a,)" or "()".
template <typename Items, typename Text>
std::string tuple_text(const Items& items, Text text) {
  return "(" + comma_separated(items, text) + (items.size() == 1 ? ",)" : ")");
}

}  // namespace anf
