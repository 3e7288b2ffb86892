// Chooses how each member of a group holds a block of rows: as rows, or as a plane for each column.
//
// Vectors lie along a row, or across a plane. Short rows, broadcasts between short dimensions and
// tiny matrix products fill their vectors only in planes. A value that is wanted in both forms must
// be transposed, so the choice is a minimum cut.
#pragma once

#include <map>

#include "lower/rows/steps.h"

namespace anf::vm::rows {

// Memory that has a part for each row.
struct Moving {
  // A register, its stride, and how many rows into it the first one lies.
  using Key = std::tuple<int, int64_t, int64_t>;
  static Key key_of(const Use& use) { return {use.index, use.stride, use.offset / use.stride}; }

  int64_t item_bytes = 0;
  int64_t begin = INT64_MAX, end = 0;  // The columns that are used.
  std::vector<size_t> users;           // The members, in order.
  bool is_made = false;                // By the first of those.
  bool is_outside = true;              // It is given to the group, or read after it.
};

struct Forms {
  // `is_read_later` says so of a register that a member makes.
  Forms(const std::vector<Member>& members, const std::function<bool(int)>& is_read_later);

  std::map<Moving::Key, Moving> values;
  std::vector<bool> in_planes;  // For each member.
  double cycles = 0;            // Roughly, for each row.
  double cycles_apart = 0;      // The same, if each member is a kernel of its own.
};

// A region or a product for a block of at most `height` rows, in one form or the other.
kernels::SymbolicRegion for_block(const kernels::Region& region, int64_t height, bool in_planes);
kernels::SymbolicProduct for_block(const kernels::Product& product, bool sums_rows, int64_t height,
                                   bool in_planes);

}  // namespace anf::vm::rows
