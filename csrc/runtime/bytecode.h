// The VM's instructions. Each graph becomes one Code.
#pragma once

#include <array>
#include <functional>

#include "ir/graph.h"
#include "kernels/cpu/procedures.h"
#include "kernels/region.h"
#include "runtime/layout.h"

namespace anf::vm {

struct NativeLoop;

enum class Opcode : uint8_t {
  Aten,         // result = primitive(operands...), through PyTorch's dispatcher
  Builtin,      // result = primitive(operands...), for the IR's own primitives
  Kernel,       // kernel(inputs..., outputs...), on raw memory
  Conform,      // result = operands[0] in `layout`, copied only if it has another
  View,         // result = operands[0]'s memory from `offset` on, seen in `layout`
  Select,       // as Aten, for a select that is expected to have `layout`
  Slice,        // the same, for a slice
  Update,       // result = write_at or add_at(operands...)
  Item,         // as Aten, for the number in a tensor
  Return,       // return operands[0]
  Branch,       // results = bodies[0] if operands[0] else bodies.back(), on operands[1:]
  SwitchLayer,  // results = bodies[operands[0]], on operands[1:]
  Loop,         // results = the carries, once bodies[0] has made the first false
  Yield,        // return operands..., as a body's results
  Entries,      // results = the list operands[0]'s entries from operands[1] on
  Length,       // result = the list operands[0]'s count of entries
  Present,      // result = whether the gradient operands[0] is there
  Append,       // as Builtin, for a list_add, which usually appends
  Integer,      // as Builtin, for the commonest arithmetic on ints
  Real,         // the same, where an operand is a float
  Check,        // as Builtin, for an exit, which is rarely taken
  Bind,         // symbol `target` = the int operands[0], or its size in dimension operands[1]
  BindStride,   // the same, for a stride
  Evaluate,     // result = the constant operands[0], at the values of its symbols
};

enum class IntegerMath : uint8_t { Add, Sub, Mul, Neg, Less, LessEqual, Equal, NotEqual };
inline constexpr std::array<std::string_view, 8> kIntegerMath = {
    "num.add", "num.sub", "num.mul", "num.neg", "num.lt", "num.le", "num.eq", "num.ne"};

// The most that any reader of a value asks of it.
enum class Need : uint8_t {
  Memory,  // Only kernels read it.
  Register,
  Tensor,  // ATen or the caller does.
};

inline constexpr size_t kMaxBuffers = 256;  // Of one kernel.

struct Source {
  int index = 0;  // Of a register, or of a constant.
  bool is_constant = false;
  bool is_last_use = false;  // The value is moved, so that its one owner may overwrite it.
};

// Memory that a kernel reads or writes.
struct Buffer {
  enum class Place : uint8_t {
    Absent,     // A null pointer.
    Tensor,     // The tensor in a register. An input is conformed first, and an output allocated.
    Number,     // The number in a register, as a double.
    Presence,   // Whether a register holds a gradient, as a double.
    Workspace,  // Planned memory, which no tensor describes.
  };

  Place place = Place::Absent;
  int index = -1;                  // The register.
  int64_t offset = 0;              // In bytes.
  const Layout* layout = nullptr;  // Of the register's tensor.
  int reusable = -1;  // A register whose tensor an output may take over, if nothing else holds it.
  bool may_be_absent = false;  // An input that then reads as zeros, which reach no result.
  bool needs_tensor = false;   // An output that no block will do for.
};

// Works out which of a kernel's outputs are gradients that are there, if some of its inputs aren't.
struct Presences {
  struct Rule {
    int input = -1;  // The position of one that decides alone.
    bool needs_all = true;
    std::vector<int> operands;  // Earlier rules.
  };

  std::vector<Rule> rules;
  std::vector<std::pair<int, int>>
      outputs;  // The position of each that may be absent, and its rule.
};

// A kernel, with its operands.
struct Launch {
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  std::shared_ptr<const kernels::Kernel> kernel;
};

using kernels::KernelMaker;

// How a launch is finished: while it is lowered or, if it has symbols, in each run.
struct Recipe {
  KernelMaker make;
  bool is_symbolic = false;  // Whether `make` reads the values.
  std::vector<std::pair<size_t, Size>>
      offsets;  // Of the inputs that have a symbolic one, in bytes.
  // This serves only until the code is finished. Row blocks may take the work. If they don't, a
  // region gets its `make`.
  std::shared_ptr<const kernels::Work> work;
};

// What a loop reads on every trip comes first.
struct Instruction : Launch {
  Opcode opcode = Opcode::Return;
  IntegerMath math = IntegerMath::Add;
  Need need = Need::Tensor;        // Of the result.
  bool reads_overwritten = false;  // A yield that can't write its carries one by one.
  bool is_long = false;            // A kernel after which it is worth reading the clock.
  int result = -1;
  int target = 0;
  std::vector<int> bodies;  // The numbers of their codes.
  std::vector<Source> operands;
  std::vector<int> releases;  // Registers to clear afterwards.

  // If a register among a kernel's `guards` holds a zero, `slow` runs in the kernel's place, one
  // call at a time. It reads only the `kept` registers. A small region has `presences` instead.
  std::vector<int> guards;
  std::shared_ptr<const Presences> presences;
  // Lowering leaves one only where the launch has symbols. `target` then numbers it among those.
  std::shared_ptr<const Recipe> recipe;
  const Primitive* primitive = nullptr;
  std::vector<int> results;
  uint64_t borrowed =
      0;  // A bit for each of the first results of Entries that need only be borrowed.
  const Layout* layout = nullptr;
  const Layout* base_layout = nullptr;
  Size offset = 0;  // In bytes.

  std::vector<int> kept;
  std::vector<Instruction> slow;
  std::string label;  // What a kernel computes.
  Origin origin;

  // Only row blocks can run its work. If they don't take it, `slow` is put in its place.
  bool lacks_kernel() const { return guards.empty() && !slow.empty(); }
};

struct Code {
  std::string name;
  int parameters = 0;  // The first registers.
  int registers = 0;
  int carries = -1;  // Of a loop's body. Its other parameters stay in place from trip to trip.
  std::vector<Instruction> instructions;
  // A loop's body may have the whole loop as machine code. If not, `obstacle` says what prevents
  // it.
  std::shared_ptr<const NativeLoop> native;
  std::string obstacle;
  // What its kernels call. All codes share these, but for the bodies that rarely run, since their
  // loops have machine code.
  std::shared_ptr<kernels::cpu::Procedures> procedures;
};

struct Bytecode {
  std::vector<Code> codes;  // The entry comes first.
  std::vector<Value> constants;
  std::shared_ptr<Layouts> layouts;
  int64_t workspace_bytes = 0;
  int symbols = 0;  // One more than the highest number.
  int symbolic_kernels = 0;

  std::string str() const;
};

}  // namespace anf::vm
