// A kernel's work, as what it does for each of some rows.
#pragma once

#include "runtime/bytecode.h"

namespace anf::vm::rows {

// How a step uses the memory behind one of its pointers, in elements.
struct Use {
  enum class Role : uint8_t {
    Absent,
    Read,
    Written,
    Table,   // It is read at indices.
    Addend,  // It is only added to a finished sum.
  };

  Role role = Role::Absent;
  int index = -1;  // The register.
  kernels::Element element = kernels::Element::F32;
  int64_t offset = 0;
  int64_t stride = 0;     // From row to row. What is written with none is summed over the rows.
  int64_t span = 0;       // Of one row.
  bool is_index = false;  // Its elements are int64s.
  Size shift = 0;         // More bytes of offset, which have symbols.

  int64_t item_bytes() const;
  // Each column lies along the rows already, as in the transpose of a matrix.
  bool is_planar() const { return stride == 1 && span > 1; }
  // If not, it is used where it lies, whatever the form of its step.
  bool has_forms() const { return stride != 0 && !is_planar() && !is_index; }
  int64_t row_bytes() const { return std::min(span, stride) * item_bytes(); }
};

// One row's work. A region's first dimension is the rows, and has size 1. A product has its m or,
// if it sums over the rows, its k for one row.
struct Step {
  std::variant<kernels::Region, kernels::Product, kernels::Indexed> work;
  std::vector<Use> uses;  // For each pointer.
  bool sums_rows = false;
};

struct Member {
  const Instruction* instruction = nullptr;
  std::vector<Step> steps;
  bool has_subrows = false;  // Its own rows are a multiple of the group's.
};

// Nothing if the work can't be cut into blocks of these rows.
std::optional<Member> by_rows(const Instruction& fused, const Size& rows, bool may_be_wide = false);

// The rows that a group which starts with this kernel should have, if any.
std::optional<Size> rows_of(const Instruction& fused);

}  // namespace anf::vm::rows
