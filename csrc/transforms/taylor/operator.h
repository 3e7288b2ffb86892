// Differential operators with constant coefficients, such as ∂t - 0.01 (∂x∂x + ∂y∂y).
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <vector>

namespace anf::taylor {

// A mixed partial derivative: the coordinates that it is taken along, sorted. The order in which
// the program took them is forgotten, and that is why each is computed once.
using Monomial = std::vector<int>;

// The coefficient of each. The empty monomial is the value itself. A coefficient that cancels to 0
// stays, since whatever the term reads still has a gradient in eager, of zeros and not None.
using Operator = std::map<Monomial, double>;

// The operator, followed by a derivative along one more coordinate.
inline Operator along(const Operator& op, int coordinate) {
  Operator result;
  for (const auto& [monomial, coefficient] : op) {
    Monomial longer = monomial;
    longer.insert(std::ranges::upper_bound(longer, coordinate), coordinate);
    result.emplace(std::move(longer), coefficient);
  }
  return result;
}

inline Operator scaled(Operator op, double factor) {
  for (auto& term : op) term.second *= factor;
  return op;
}

// Divides by the largest coefficient, which it returns. Multiples of an operator then share work.
inline double normalize(Operator& op) {
  double largest = 0;
  for (const auto& term : op) {
    if (std::abs(term.second) > std::abs(largest)) largest = term.second;
  }
  for (auto& term : op) term.second = largest == 0 ? 1 : term.second / largest;
  return largest;
}

// The stack of a source's first derivatives is asked for as one along a coordinate below 0.
inline Operator stack_of(size_t source) { return {{{-1 - static_cast<int>(source)}, 1}}; }

inline std::optional<size_t> stacked_source(const Operator& op) {
  const Monomial& first = op.begin()->first;
  return !first.empty() && first[0] < 0 ? std::optional<size_t>(-1 - first[0]) : std::nullopt;
}

}  // namespace anf::taylor
