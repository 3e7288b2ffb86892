// Cuts a region into passes, each of which is one launch and sums over one set of dimensions.
//
// A sum that is too long for one block is split. Each split leaves its part in scratch memory, and
// a later pass adds those up. No atomic is used, so a result is the same in every run.
#pragma once

#include <cstddef>

#include "kernels/region.h"

namespace anf::kernels::cuda {

inline constexpr int64_t kBlockThreads = 256;

struct Operand {
  static constexpr int kScratch = -1;

  int pointer = 0;     // Among the region's inputs and then its outputs, or kScratch.
  int64_t offset = 0;  // In elements.
  Access access;       // Over the pass's own dimensions.
  // Of an output:
  int step = 0;
  double scale = 1;
  bool is_sum = false;
};

struct Pass {
  Element compute = Element::F32;
  // The kept dimensions, then the summed ones. In each group the last is nearest in memory.
  std::vector<int64_t> shape;
  size_t kept_rank = 0;
  std::vector<Operand> inputs;  // Only those that the outputs need.
  std::vector<Step> steps;      // Likewise.
  std::vector<Operand> outputs;

  int64_t kept = 1;    // The number of sums that an output has.
  int64_t summed = 1;  // The number of terms in each.
  // The threads of a block that share a sum. They are neighbours if its terms are.
  int64_t sum_threads = 1;
  bool terms_are_adjacent = false;
  int64_t splits = 1;  // The blocks that share a sum. Split s writes s * kept elements further on.

  int64_t sums_per_block() const { return kBlockThreads / sum_threads; }
  int64_t blocks() const { return (kept + sums_per_block() - 1) / sums_per_block() * splits; }
};

struct Passes {
  std::vector<Pass> list;  // In the order that they must run.
  int64_t scratch_doubles = 0;
};

Passes plan_passes(const Region& region);

int operand_count(Math math);

}  // namespace anf::kernels::cuda
