// Several kernels over the same rows, run one block of rows at a time. What one hands to the next
// then stays in the cache, and needs only a row block's memory.
#pragma once

#include <memory>
#include <optional>

#include "kernels/region.h"

namespace anf::kernels::cpu {

// How work uses the memory behind one of its pointers, in bytes.
struct RowUse {
  int64_t stride = 0;    // From row to row. An output with none is summed over the rows.
  int64_t span = 0;      // Of one row.
  bool is_late = false;  // It is only added to a finished sum.
};

// One for each pointer, unless the work can't be cut into blocks of these rows.
std::optional<std::vector<RowUse>> row_uses(const Work& work, int64_t rows);

// No output shares its memory with an input.
struct RowBlocks {
  static constexpr int kAbsent = -1, kScratch = -2;

  struct Pointer {
    int operand =
        kAbsent;         // Which of the kernel's pointers. Scratch holds one row block of a value.
    int64_t offset = 0;  // In bytes.
  };

  struct Stage {
    Work work;
    std::vector<Pointer> pointers;
  };

  int64_t rows = 1, height = 1;
  int64_t scratch_bytes = 0;
  std::vector<Stage> stages;
};

std::unique_ptr<const Kernel> prepare(const RowBlocks& blocks);
std::unique_ptr<const KernelOfRows> prepare_for_any_rows(const RowBlocks& blocks);

}  // namespace anf::kernels::cpu
