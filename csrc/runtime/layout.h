// Tensor types that the VM compares by their address.
#pragma once

#include <c10/util/DimVector.h>

#include <deque>
#include <unordered_map>

#include "ir/type.h"

namespace anf::vm {

inline constexpr int64_t kMaxBlockBytes = 64 << 10;

struct Layout {
  Layout() = default;
  Layout(const TensorType& type, SymbolValues values = {});

  int64_t rank() const { return std::ssize(sizes); }
  // Whether these differ from its own at most in strides that no element is reached by.
  bool matches(c10::IntArrayRef other_sizes, c10::IntArrayRef other_strides) const;
  bool same_layout(const Layout& other) const;
  bool suits_block() const;
  std::string str() const;

  DType dtype = DType::Float;
  Device device = c10::kCPU;
  c10::DimVector sizes, strides;
  int64_t elements = 0;
  int64_t item_bytes = 0;
  int64_t bytes = 0;       // From the first element to the end of the last.
  bool is_packed = false;  // As is_dense().
  // The next run may ask for a little more or less, so its memory is rounded up to be of use again.
  bool varies = false;
  // A value of this layout needs no tensor, since it is small and the layout outlasts it.
  bool fits_block = false;

  // In bytecode, one with symbols has only its dtype and device. Each run works out the rest.
  const TensorType* symbolic = nullptr;
  int number = -1;  // Among those with symbols.
};

// An equal one that lasts for ever and fits a block, for a list of residuals that outlives the
// program that wrote it. Null once the table is full: such values then live in tensors, which is
// only slower.
const Layout* lasting_layout(const Layout& layout);

// One for each type that a program reads or writes as raw memory.
class Layouts {
 public:
  // Blocks pay in code that is repeated, in lists, and where no workspace can be planned. Without
  // them, nothing is added to the process's table.
  Layouts(bool uses_blocks, bool has_lists) : has_lists(has_lists), uses_blocks_(uses_blocks) {}

  const Layout* of(const Type& tensor);
  int symbolic_count() const { return symbolic_count_; }

  const bool has_lists;  // Or closures. Only those hold a block past the end of a run.

 private:
  bool uses_blocks_;
  int symbolic_count_ = 0;
  std::deque<Layout> own_;
  std::unordered_map<Type, const Layout*, Hash> known_;
};

}  // namespace anf::vm
