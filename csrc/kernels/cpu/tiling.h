// Cuts a region's iteration space into tiles that fit the L1 cache, and orders the loops over them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cpu/instruction.h"
#include "kernels/region.h"

namespace anf::kernels::cpu {

// An operand is an input or an output, numbered as Kernel::run's pointers are.
struct Dimension {
  int64_t size = 1;
  std::vector<int64_t> strides;  // For each operand
};

// Dimensions are listed outermost first.
struct Tiling {
  std::vector<Dimension> loops;  // From tile to tile
  std::vector<Dimension> tile;   // Within a full tile. Never empty.

  // The loop that steps along tile[0], and the size of tile[0] in that loop's last round.
  std::optional<size_t> cut;
  int64_t last_size = 1;

  // The outputs whose sums span tiles. No sum crosses the first `group_loops` loops, so the tiles
  // under those form a group, whose sums are finished before the next group starts.
  std::vector<size_t> accumulated;
  size_t group_loops = 0;
};

Tiling tile_region(const Region& region, int64_t tile_bytes, int64_t lanes);

int64_t element_count(std::span<const Dimension> dimensions);

// Those along which the operand moves.
std::vector<Dimension> kept_by(size_t operand, std::span<const Dimension> dimensions);

Layout layout_of(size_t operand, std::span<const Dimension> dimensions);

// Gives a layout of short or strided runs its windows, if it has them.
bool find_windows(Layout& layout, int64_t lanes, int64_t element_bytes);

// The dimensions of an output's accumulator, which holds one group's sums densely.
std::vector<Dimension> accumulator_dimensions(const Tiling& tiling, size_t operand, bool last);

}  // namespace anf::kernels::cpu
