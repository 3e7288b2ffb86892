// What is known about each step of a region once it is tiled.
#pragma once

#include <optional>
#include <vector>

#include "kernels/cpu/routines.h"
#include "kernels/cpu/tiling.h"
#include "kernels/region.h"

namespace anf::kernels::cpu {

struct Node {
  std::vector<int> operands;  // Earlier nodes
  std::optional<Pair> pair;   // If the step has absorbed one of its operands
  int uses = 0;               // By nodes and outputs. A node with none is not run.
  bool uniform = false;       // The same throughout a tile
  bool invariant = false;     // The same in each of several tiles
};

// One node for each step.
std::vector<Node> analyse_steps(const Region& region, const Tiling& tiling);

// A rough count, for one vector of every step.
double estimate_cycles(const Region& region);

}  // namespace anf::kernels::cpu
