// Sizes, strides and other ints that are constants, or expressions in symbols.
//
// A symbol gets its value once in each run: on entry, from an argument, or from a `bind`. So two
// equal expressions have equal values wherever they stand, and one program serves every size.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace anf {

struct Symbol {
  // Written as s0, u0 and i0. A dimension of 0 or 1 broadcasts or is empty, so what is known not to
  // be one of those needs fewer cases.
  enum class Range : uint8_t { AtLeastTwo, AtLeastZero, AnyInt };
  static constexpr int64_t kUsualValue = 256;

  int number = 0;  // Unique within a program, whatever the range.
  Range range = Range::AtLeastTwo;
  int64_t hint = kUsualValue;  // A likely value. It may steer a choice, but never a result.

  auto operator<=>(const Symbol&) const = default;
};

// Each symbol's value, by its number.
using SymbolValues = std::span<const int64_t>;
inline constexpr int64_t kUnbound = INT64_MIN;

// A polynomial in symbols, and in quotients, minima and maxima of other sizes. It is kept in a
// normal form, so `==` says that two sizes are equal for all values of their symbols. They may be
// equal by chance when it doesn't, and there is no `<`: ask `is_at_least`, or compare hints.
class Size {
 public:
  constexpr Size(int64_t value = 0) : constant_(value) {}
  explicit Size(const Symbol& symbol);

  bool is_unknown() const { return !terms_ && constant_ == kUnbound; }
  bool is_symbolic() const { return terms_ != nullptr; }
  std::optional<int64_t> constant() const;
  const Symbol* symbol() const;  // If it is one and nothing more.

  int64_t at(SymbolValues values) const { return terms_ ? evaluate(values) : constant_; }
  int64_t hint() const;
  // Whether that can be proved, for all values of the symbols.
  bool is_at_least(const Size& other) const;
  // Appends those that aren't listed yet.
  void list_symbols(std::vector<Symbol>& symbols) const;

  bool operator==(const Size&) const = default;
  size_t hash() const;
  std::string str() const;

  struct Terms;

 private:
  friend class Polynomial;
  int64_t evaluate(SymbolValues values) const;

  int64_t constant_;
  const Terms* terms_ = nullptr;  // Interned.
};

// What nothing names. It equals itself as a type, but two of them need not have one value.
inline constexpr Size kUnknown = kUnbound;

inline bool are_same(const Size& a, const Size& b) { return a == b && !a.is_unknown(); }

// Each gives kUnknown if an operand is, or if the result would overflow or be very long.
Size operator+(const Size& a, const Size& b);
Size operator-(const Size& a, const Size& b);
Size operator*(const Size& a, const Size& b);
Size minimum(const Size& a, const Size& b);
Size maximum(const Size& a, const Size& b);
Size floor_divide(const Size& a, const Size& b);  // Also unless `b` is surely positive.

// The quotient, if multiplying it by `b` gives `a` whatever the symbols are.
std::optional<Size> divide_exactly(const Size& a, const Size& b);

using Shape = std::vector<Size>;
using Ints = std::vector<int64_t>;

Size product_of(std::span<const Size> sizes);
Ints evaluate(std::span<const Size> sizes, SymbolValues values = {});
inline Shape shape_of(std::span<const int64_t> sizes) { return {sizes.begin(), sizes.end()}; }

}  // namespace anf
