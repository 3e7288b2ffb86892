// Finds the loops whose lanes, such as paths or particles, never meet. A block of such lanes can
// run through many trips while it is in the cache, and threads can share out the blocks.
#pragma once

#include "ir/manager.h"

namespace anf::vm::loop {

struct Lanes {
  Size count;    // A tensor has the lanes in its one dimension of this size, if it has any.
  NodeSet sums;  // The carries that are sums over the lanes, and so the sum of the blocks' own.
};

// Along the longest dimension of the carries, if that is long.
std::optional<Lanes> find_lanes(Graph* body, const Manager& manager);
std::optional<Lanes> find_lanes(Graph* body, const Manager& manager, const Size& count);

}  // namespace anf::vm::loop
