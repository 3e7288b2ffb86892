// Turns a tiled region into lists of instructions.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/cpu/instruction.h"
#include "kernels/cpu/tiling.h"
#include "kernels/region.h"

namespace anf::kernels::cpu {

// The base pointers are these two, then one for each operand, then one for each accumulator.
constexpr int32_t kSlotBase = 0, kConstantBase = 1, kOperandBase = 2;

using Code = std::vector<Instruction>;

struct TileProgram {
  Code setup;  // Once for each task: the invariant steps

  // Each for a full tile, and for the last round of the loop that cuts the tile.
  std::array<Code, 2> body;    // For each tile
  std::array<Code, 2> finish;  // For each group: accumulators -> outputs

  int64_t slot_bytes = 0;
  std::vector<char> constants;
  std::vector<std::unique_ptr<const Layout>> layouts;
};

TileProgram compile_tiles(const Region& region, const Tiling& tiling, int64_t lanes);

}  // namespace anf::kernels::cpu
