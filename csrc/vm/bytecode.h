// The VM's instructions. Each graph becomes one Code, whose closure holds its free variables.
#pragma once

#include <array>

#include "ir/graph.h"
#include "kernels/region.h"

namespace anf::vm {

enum class Opcode : uint8_t {
  Aten,      // result = primitive(operands...), through PyTorch's dispatcher
  Builtin,   // result = primitive(operands...), for the IR's own primitives
  Raw,       // kernel(inputs..., outputs...), on raw memory
  Conform,   // result = a plain tensor laid out as `type`, copied only if it isn't one
  View,      // result = operands[0]'s memory from `offset` on, seen as `type`
  Closure,   // result = code `target`, capturing operands...
  Call,      // result = operands[0](operands[1:]...)
  TailCall,  // return operands[0](operands[1:]...), in this frame
  Return,    // return operands[0]
  Branch,    // results = code `target` if operands[0] else code `otherwise`, on operands[1:]
  Loop,      // results = the carries, once code `target` has made the first false
  Yield,     // return operands..., as a body's results
  Entries,   // results = the list operands[0]'s entries from operands[1] on
  Integer,   // as Builtin, for the commonest arithmetic on two ints
  Move,      // result = operands[0]
};

enum class IntegerMath : uint8_t { Add, Sub, Less, LessEqual, Equal, NotEqual };
inline constexpr std::array<std::string_view, 6> kIntegerMath = {"num.add", "num.sub", "num.lt",
                                                                 "num.le",  "num.eq",  "num.ne"};

struct Source {
  int index = 0;  // Of a register, or of a constant.
  bool is_constant = false;
  bool is_last_use = false;  // The value is moved, so that its one owner may overwrite it.
};

// Memory that a kernel reads or writes.
struct Buffer {
  enum class Place : uint8_t {
    Absent,     // A null pointer.
    Tensor,     // The tensor in a register. For an output it is allocated first.
    Number,     // The number in a register, as a double.
    Workspace,  // Planned memory, which no tensor describes.
  };

  Place place = Place::Absent;
  int index = 0;       // The register.
  int64_t offset = 0;  // In bytes.
  TensorType type;     // Of an output tensor.
  int reusable = -1;   // A register whose tensor an output may take over, if nothing else holds it.
};

struct Instruction {
  Opcode opcode = Opcode::Return;
  int result = -1;
  int target = 0;
  int otherwise = 0;
  IntegerMath math = IntegerMath::Add;
  std::vector<int> results;
  std::vector<Source> operands;
  std::vector<int> releases;  // Registers to clear afterwards.
  const Primitive* primitive = nullptr;

  std::shared_ptr<const kernels::Kernel> kernel;
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  // If a register among a kernel's `guards` holds a zero, `slow` runs in the kernel's place, one
  // call at a time. It reads only the `kept` registers.
  std::vector<int> guards;
  std::vector<int> kept;
  std::vector<Instruction> slow;
  std::string label;  // What a kernel computes.

  TensorType type;
  int64_t offset = 0;  // In elements.
  Origin origin;
};

struct Code {
  std::string name;
  int parameters = 0;  // The first registers. The captures come next.
  int registers = 0;
  int carries = -1;  // Of a loop's body. Its other parameters stay in place from trip to trip.
  std::vector<Instruction> instructions;
};

struct Bytecode {
  std::vector<Code> codes;  // The entry comes first.
  std::vector<Value> constants;
  int64_t workspace_bytes = 0;

  std::string str() const;
};

}  // namespace anf::vm
