// ATen's spellings of a gather of whole rows, and of a scatter that adds to them.
#pragma once

#include <algorithm>
#include <array>

#include "ops/updates.h"

namespace anf {

// The table of rows is the first operand.
struct PickSpelling {
  std::string_view name;
  // Subscripts must be a list of one vector. Elements must have each index spread over its row.
  Indexing indexing;
  bool adds = false;
  std::optional<size_t> factor;  // The position of `alpha` or `accumulate`.

  // The positions of these operands.
  size_t indices() const { return indexing == Indexing::Subscripts ? 1 : 2; }
  size_t terms() const { return indices() + 1; }

  // Whether a call picks along the first dimension, and adds its terms as they are. `is(i, n)` says
  // whether operand i is the number n.
  template <typename Is>
  bool is_plain(const Is& is) const {
    return (indexing == Indexing::Subscripts || is(1, 0)) && (!factor || is(*factor, 1));
  }
};

// Or null.
inline const PickSpelling* find_pick_spelling(std::string_view name) {
  static constexpr auto kSpellings = std::to_array<PickSpelling>({
      {"index.Tensor", Indexing::Subscripts},
      {"index_put", Indexing::Subscripts, true, 3},
      {"index_select", Indexing::Slices},
      {"index_add", Indexing::Slices, true, 4},
      {"gather", Indexing::Elements},
      {"scatter_add", Indexing::Elements, true},
  });
  const auto* found = std::ranges::find(kSpellings, name, &PickSpelling::name);
  return found == kSpellings.end() ? nullptr : found;
}

}  // namespace anf
