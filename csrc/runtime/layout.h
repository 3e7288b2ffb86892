// Tensor types that the VM compares by their address.
#pragma once

#include <deque>
#include <unordered_map>

#include "ir/type.h"

namespace anf::vm {

inline constexpr int64_t kMaxBlockBytes = 64 << 10;

struct Layout : TensorType {
  explicit Layout(TensorType type);

  int64_t elements;
  int64_t item_bytes;
  int64_t bytes;   // From the first element to the end of the last.
  bool is_packed;  // As is_dense().
  // A value of this layout needs no tensor, since it is small and the layout lasts for ever. A tape
  // may outlive the program that wrote it.
  bool fits_block = false;
};

// One for each type that a program reads or writes as raw memory.
class Layouts {
 public:
  // Blocks pay only where code is repeated. Without them, nothing is added to the process's table.
  explicit Layouts(bool uses_blocks) : uses_blocks_(uses_blocks) {}

  const Layout* of(const Type& tensor);

 private:
  bool uses_blocks_;
  std::deque<Layout> own_;
  std::unordered_map<Type, const Layout*, Hash> known_;
};

}  // namespace anf::vm
