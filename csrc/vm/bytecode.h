// The VM's instructions. Each graph becomes one Code, whose closure holds its free variables.
#pragma once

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
};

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
  std::vector<Source> operands;
  std::vector<int> releases;  // Registers to clear afterwards.
  const Primitive* primitive = nullptr;

  std::shared_ptr<const kernels::Kernel> kernel;
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  std::string label;  // What a kernel computes.

  TensorType type;
  int64_t offset = 0;  // In elements.
  Origin origin;
};

struct Code {
  std::string name;
  int parameters = 0;  // The first registers. The captures come next.
  int registers = 0;
  std::vector<Instruction> instructions;
};

struct Bytecode {
  std::vector<Code> codes;  // The entry comes first.
  std::vector<Value> constants;
  int64_t workspace_bytes = 0;

  std::string str() const;
};

}  // namespace anf::vm
