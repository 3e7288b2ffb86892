// Several kernels over the same rows, run one block of rows at a time. What one hands to the next
// then stays in the cache, and needs only a row block's memory.
#pragma once

#include "kernels/cpu/procedures.h"
#include "kernels/cpu/routines.h"
#include "kernels/region.h"

namespace anf::kernels::cpu {

// No output shares its memory with an input.
struct RowBlocks {
  struct Pointer {
    enum class Base : uint8_t {
      Absent,
      Operand,  // One of the kernel's pointers.
      Scratch,  // A task's own memory.
      Total,    // A task's part of a sum.
    };

    Base base = Base::Absent;
    int index = 0;                   // Of the operand or the sum.
    int64_t offset = 0, stride = 0;  // In bytes. The stride is from row to row.
  };

  // In a region or a product, share_of_rows stands for the block's count of rows. A transposition
  // has two pointers: from, to. Of a scatter-add's, the first is absent and the last is a total.
  struct Stage {
    std::variant<SymbolicRegion, SymbolicProduct, Transposition, Indexed> work;
    std::vector<Pointer> pointers;
  };

  // A weight that is stored by columns, and is put in rows once and not for every block.
  struct Copy {
    Transposition work;
    int64_t rows = 0;
    Pointer from, to;
  };

  // Each task has a total, which starts at zero. The addend is read once all blocks are done.
  struct Sum {
    Element element = Element::F32;
    Element total = Element::F32;  // A region's is in doubles.
    Size count;
    Pointer out, addend;
  };

  Size rows;
  int64_t height = 1;
  int64_t scratch_bytes = 0;
  double cycles_per_row = 0;
  std::vector<Copy> copies;
  std::vector<Stage> stages;
  std::vector<Sum> sums;
};

// The procedures must outlast the kernels.
KernelMaker prepare(RowBlocks blocks, Procedures& procedures);

}  // namespace anf::kernels::cpu
