// Groups a graph's calls into the units that instructions are made from.
#pragma once

#include "ir/manager.h"
#include "kernels/region.h"
#include "lower/locations.h"

namespace anf::vm {

struct Unit {
  enum class Sort : uint8_t {
    Plain,   // One call, which the dispatcher or the VM runs.
    Region,  // Element-wise calls and sums over one iteration space.
    Own,     // One call with a kernel of its own, then the reads or the sum of its results.
    Concat,  // One call that puts its operands side by side.
  };

  Sort sort = Sort::Plain;
  Nodes members;
  kernels::Element compute = kernels::Element::F32;
};

// The units in the order that they run. Without `locations`, every one is plain.
std::vector<Unit> fuse(const Graph* graph, const Manager& manager, const Locations* locations);

}  // namespace anf::vm
