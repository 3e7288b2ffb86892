// A loop as one function in machine code, and how the VM hands it its operands.
//
// The function takes an array of 64-bit words, which holds all of its state. Each call runs at most
// `words[kFuel]` trips, and leaves the rest there. Between calls the VM can make room in lists and
// look for Ctrl-C.
#pragma once

#include <atomic>

#include "kernels/region.h"
#include "ops/host.h"
#include "runtime/layout.h"

namespace anf::vm {

struct DeviceLoop;

struct NativeLoop {
  static constexpr int kFuel = 0, kScratch = 1;  // Words.
  static constexpr int kPatience = 2;  // The trips that inner loops may make before they pause.
  static constexpr int kFinished = 2;  // A status. With 0 it has run out of fuel.
  static constexpr int64_t kManyElements = 1 << 16;  // Tens of microseconds' work.

  // In one nest. Past this, the VM's own kernels pay if they have threads enough, though they make
  // about twice the passes. Past the larger limit, a trip would keep Ctrl-C waiting.
  static int64_t most_elements();

  // One entry of each of a list's records. Its words point to columns: see columns.h.
  struct Field {
    Type type;  // Zero if nothing reads or writes it.
    int data = -1;
    int present = -1;  // If the type may be zero.
    // For a branch's residuals, the fields of each of its bodies. `data` then says which one ran.
    std::vector<std::vector<Field>> cases;
    // For an inner loop's list, its fields. All such lists share their columns, and `data` holds
    // where each starts in those and its count of records.
    std::vector<Field> inner;
    int records = -1, capacity = -1;  // The words for those columns' counts.
  };

  struct Parameter {
    enum class Sort : uint8_t {
      Unused,
      Number,     // `word` holds it.
      Invariant,  // `word` points to a tensor of this type.
      Carry,      // The same, for memory that is the function's own. It may swap that with others'.
      ReadList,   // `word` counts its records.
      GrownList,  // The same, for a list that gains records.
    };

    Sort sort = Sort::Unused;
    Type type;
    const Layout* layout = nullptr;  // Of a tensor. It belongs to the bytecode.
    int word = -1;
    int present = -1;  // If the type may be zero.
    int spare = -1;    // Points to memory for a carry's next value, if it needs any.
    std::vector<Field> fields;
    // The most records that a trip adds, if a branch decides that. Otherwise it adds one.
    std::optional<int64_t> most_added;
    // Of a carry, in a loop with lanes. Each block has its own copy of one that doesn't have them.
    bool has_lanes = false;
    bool is_sum = false;  // The blocks' copies are added up at the end.
  };

  // Lanes that never meet. The function runs only a block of them, with words of its own.
  struct Lanes {
    Size count;
    int64_t unit = 1;    // Each block has a whole number of these.
    int first = -1;      // The word for the block's first lane.
    int units = -1;      // The word for its count of units.
    int64_t widest = 1;  // The likely elements that a lane has in a nest.
  };

  struct Evaluated {
    int word;
    Size size;
  };

  // In eager, this carry's last value might be that parameter's first value, or its last. If their
  // elements are equal the VM runs the loop instead, since it keeps aliases.
  struct Twins {
    size_t carry, other;
    bool is_last;
  };

  std::shared_ptr<const MachineCode> code;
  std::shared_ptr<const DeviceLoop> on_device;  // If its tensors are on one: see device_loop.h.
  std::string text;                             // Of its kernel IR.
  int words = 3;
  size_t carries = 0;
  std::vector<Parameter> parameters;
  std::optional<Lanes> lanes;
  std::vector<Twins> twins;
  std::vector<Evaluated> sizes;    // Those with symbols.
  std::vector<Evaluated> buffers;  // Scratch memory whose count of bytes has symbols.
  int64_t scratch_bytes = 0;       // The rest of it.
  Shape extents;                   // The count of elements in each loop nest that has no lanes.
  // Kernels that it calls, and the words for their addresses and for that of `run_kernel`.
  std::vector<std::pair<int, std::shared_ptr<const kernels::Kernel>>> kernels;
  int run_kernel = -1;
  int pause = -1;  // The word for a function that inner loops call, before one for its argument.
  bool is_slow_to_start = false;  // Copying its carries in costs more than several trips do.
  mutable std::atomic<int64_t> last_trips = 0;  // A guess at how much room lists will need.
};

}  // namespace anf::vm
