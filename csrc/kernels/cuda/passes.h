// Cuts a region into passes, each of which sums over one set of dimensions, and shares each pass
// among threads. Only likely sizes steer these choices, and any choice is right for all sizes.
#pragma once

#include "kernels/region.h"

namespace anf::kernels::cuda {

// How the threads of a block are laid over some sums.
struct Sharing {
  static Sharing choose(const Size& sums, const Size& terms, bool terms_are_adjacent);

  int64_t sums_per_block() const;
  // The blocks that had best share each sum. If there are several, a second launch adds their
  // parts.
  int64_t splits(int64_t sums, int64_t terms) const;

  int64_t sum_threads = 1;          // Those that share a sum, which is a power of two.
  bool terms_are_adjacent = false;  // So those threads are neighbours.
};

struct Pass {
  std::span<const Size> kept() const { return std::span(region.shape).first(kept_rank); }
  std::span<const Size> summed() const { return std::span(region.shape).subspan(kept_rank); }

  // With the kept dimensions first, then the summed ones. In each group the last is nearest in
  // memory.
  SymbolicRegion region;
  size_t kept_rank = 0;
  // Positions among the region's outputs. Other passes write the rest.
  std::vector<size_t> sums, stores;
  Sharing sharing;
};

std::vector<Pass> plan_passes(const SymbolicRegion& region);

}  // namespace anf::kernels::cuda
