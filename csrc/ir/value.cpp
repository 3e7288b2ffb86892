#include "ir/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <iomanip>
#include <sstream>

#include "ir/graph.h"

namespace anf {
namespace {

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;  // Clang 14 can't deduce it.

using SharedTuple = std::shared_ptr<const Value::Tuple>;
using SharedObject = std::shared_ptr<const Object>;

uint64_t bits(double value) { return std::bit_cast<uint64_t>(value); }

// The shortest text that reads back as the same float, and never as an int.
std::string float_text(double value) {
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), value).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

}  // namespace

Value::Value() = default;
Value::Value(None) {}
Value::Value(Zero) : data_(Zero{}) {}
Value::Value(Token) : data_(Token{}) {}
Value::Value(bool value) : data_(value) {}
Value::Value(int value) : data_(int64_t{value}) {}
Value::Value(int64_t value) : data_(value) {}
Value::Value(double value) : data_(value) {}
Value::Value(std::complex<double> value) : data_(value) {}
Value::Value(const char* value) : data_(std::string(value)) {}
Value::Value(std::string value) : data_(std::move(value)) {}
Value::Value(DType value) : data_(value) {}
Value::Value(Device value) : data_(value) {}
Value::Value(Tuple elements) : data_(std::make_shared<const Tuple>(std::move(elements))) {}
Value::Value(const std::vector<int64_t>& elements)
    : Value(Tuple(elements.begin(), elements.end())) {}
Value::Value(const Size& size) : data_(size) {
  if (!size.is_symbolic()) data_ = size.constant().value();
}
Value::Value(const Shape& sizes) : Value(Tuple(sizes.begin(), sizes.end())) {}
Value::Value(const Primitive* primitive) : data_(primitive) {}
Value::Value(Graph* graph) : data_(graph) {}
Value::Value(SharedObject object) : data_(std::move(object)) {}
Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

const Value::Tuple* Value::tuple() const {
  const auto* held = as<SharedTuple>();
  return held ? held->get() : nullptr;
}

std::optional<double> Value::number() const {
  if (const auto* value = as<double>()) return *value;
  if (const auto* value = as<int64_t>()) return static_cast<double>(*value);
  if (const auto* value = as<bool>()) return *value ? 1.0 : 0.0;
  return std::nullopt;
}

bool Value::is_symbolic() const {
  return is<Size>() || (tuple() && std::ranges::any_of(*tuple(), &Value::is_symbolic));
}

bool Value::operator==(const Value& other) const {
  if (data_.index() != other.data_.index()) return false;
  return std::visit(
      [&]<typename T>(const T& mine) {
        const T& theirs = *other.as<T>();
        if constexpr (std::is_empty_v<T>) {
          return true;
        } else if constexpr (std::is_same_v<T, double>) {
          return bits(mine) == bits(theirs);
        } else if constexpr (std::is_same_v<T, std::complex<double>>) {
          return bits(mine.real()) == bits(theirs.real()) &&
                 bits(mine.imag()) == bits(theirs.imag());
        } else if constexpr (std::is_same_v<T, SharedTuple>) {
          return *mine == *theirs;
        } else {
          return mine == theirs;
        }
      },
      data_);
}

size_t Value::hash() const {
  const auto payload = []<typename T>(const T& value) -> size_t {
    if constexpr (std::is_empty_v<T>) {
      return 0;
    } else if constexpr (std::is_same_v<T, std::complex<double>>) {
      return mix(bits(value.real()), bits(value.imag()));
    } else if constexpr (std::is_same_v<T, SharedTuple>) {
      size_t seed = 0;
      for (const Value& element : *value) seed = mix(seed, element.hash());
      return seed;
    } else if constexpr (std::is_same_v<T, Size>) {
      return value.hash();
    } else {
      return std::hash<T>()(value);
    }
  };
  return mix(data_.index(), std::visit(payload, data_));
}

std::string Value::str() const {
  using Text = std::string;
  return std::visit(
      Overloaded{
          [](None) -> Text { return "none"; },
          [](Zero) -> Text { return "zero"; },
          [](Token) -> Text { return "token"; },
          [](bool value) -> Text { return value ? "true" : "false"; },
          [](int64_t value) { return std::to_string(value); },
          [](double value) { return float_text(value); },
          [](std::complex<double> value) {
            return "<" + float_text(value.real()) + ", " + float_text(value.imag()) + ">";
          },
          [](const Text& value) { return (std::ostringstream() << std::quoted(value)).str(); },
          [](const Size& value) { return "{" + value.str() + "}"; },
          [](DType value) { return dtype_name(value); },
          [](Device value) { return "@" + value.str(); },
          [](const SharedTuple& elements) {
            return tuple_text(*elements, [](const Value& element) { return element.str(); });
          },
          [](const Primitive* primitive) { return primitive->label; },
          [](Graph* graph) { return graph->name; },
          [](const SharedObject& object) { return "$" + object->name(); },
      },
      data_);
}

std::string dtype_name(DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return "b8";
    case DType::Byte:
      return "u8";
    case DType::Int:
      return "i32";
    case DType::Long:
      return "i64";
    case DType::Half:
      return "f16";
    case DType::BFloat16:
      return "bf16";
    case DType::Float:
      return "f32";
    case DType::Double:
      return "f64";
    case DType::ComplexFloat:
      return "c64";
    case DType::ComplexDouble:
      return "c128";
    default:
      return c10::toString(dtype);
  }
}

std::optional<DType> dtype_named(std::string_view name) {
  for (int code = 0; code < static_cast<int>(DType::Undefined); ++code) {
    if (dtype_name(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  return std::nullopt;
}

}  // namespace anf
