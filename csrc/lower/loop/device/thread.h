// A loop's tensors as one thread of a device sees them. The thread has one lane, so a tensor with
// the lanes in one dimension is to it a small array, of size 1 there. Each element is a value of
// the kernel IR, and so stays in a register.
#pragma once

#include "lower/loop/array.h"

namespace anf::vm::loop::device {

// What a node's value is. A token or a constant option has none of these.
struct Held {
  struct Memory {
    ir::Value data;
    TensorType type;
  };

  std::optional<ir::Value> number;  // For a list, its count of records.
  Presence present;
  // A tensor has one of these two or both, but on the host neither.
  std::optional<Memory> memory;  // All of it, for every lane. It is read only if it is present.
  ir::Values elements;           // The thread's own, in row-major order.
  std::vector<Held> parts;       // Of a tuple.
};

using HeldOf = std::function<Held(const Node*)>;

class Thread {
 public:
  // A loop with no lanes has one thread.
  Thread(Frame& frame, std::optional<Size> lanes, ir::Value lane)
      : frame_(frame), lanes_(lanes), lane_(lane) {}

  bool has_lanes(const TensorType& type) const;
  // Whether a thread can hold its elements.
  bool can_hold(const TensorType& type) const;
  int64_t count_of(const TensorType& type) const;
  ir::Value lane() const { return lane_; }
  ir::Value is_first() const { return equal(lane_, lane_.like(0)); }

  // Of the thread's elements. The strides are in elements.
  ir::Values addresses(ir::Value data, const TensorType& type, const ir::Values& strides) const;
  ir::Values addresses(const Held::Memory& memory) const;
  // What is absent reads as zeros.
  static ir::Values load(const ir::Values& addresses, DType dtype, const Presence& present);
  ir::Values elements_of(const Held& tensor, const TensorType& type) const;
  // What has no lanes is the same in every thread, and only the first stores it.
  void store(const Held::Memory& memory, const ir::Values& elements) const;

  // The result of a call on tensors, but for its presence.
  Held compute(const Node* call, const HeldOf& held_of) const;
  // The index has been checked, and counts from the front.
  Held select(const Node* call, const Held& whole, int64_t dim, ir::Value index) const;

 private:
  class Call;

  // The sizes of the thread's array.
  Ints own_sizes(const TensorType& type) const;

  Frame& frame_;
  std::optional<Size> lanes_;
  ir::Value lane_;
};

// The node's type, which must be that of a tensor with known sizes.
const TensorType& tensor_type(const Node* node);

}  // namespace anf::vm::loop::device
