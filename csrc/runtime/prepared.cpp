#include "runtime/prepared.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "ops/updates.h"

namespace anf::vm {

bool takes_long(const Launch& launch, const Bytecode& bytecode) {
  constexpr int64_t kSmallBytes = 4096;
  const auto is_large = [&](const Buffer& buffer) {
    if (buffer.place == Buffer::Place::Workspace) return bytecode.workspace_bytes > 4 * kSmallBytes;
    return buffer.place == Buffer::Place::Tensor && buffer.layout->bytes > kSmallBytes;
  };
  return std::ranges::any_of(launch.inputs, is_large) ||
         std::ranges::any_of(launch.outputs, is_large);
}

Prepared::Prepared(Bytecode& bytecode) : starts(bytecode.codes.size()) {
  // A constant outlives the mode that it was made in.
  const c10::InferenceMode normal_tensors(false);
  for (const Value& constant : bytecode.constants) {
    constants.emplace_back(constant.is_symbolic() ? IValue() : to_runtime(constant));
  }
  for (Code& code : bytecode.codes) {
    for (Instruction& instruction : code.instructions) {
      prepare(instruction, bytecode);
      for (Instruction& step : instruction.slow) prepare(step, bytecode);
    }
  }
}

void Prepared::prepare(Instruction& instruction, const Bytecode& bytecode) {
  instruction.is_long = !instruction.recipe && takes_long(instruction, bytecode);
  if (instruction.opcode == Opcode::Update) {
    const Op op = instruction.primitive->op;
    instruction.target = static_cast<int>(updates.size());
    updates.emplace_back(op, bytecode.constants[instruction.operands[position_of_how(op)].index]);
  }
  if (!instruction.primitive || instruction.primitive->op != Op::Aten) return;
  std::vector<const Value*> known;
  for (const Source& source : instruction.operands) {
    known.push_back(source.is_constant ? &bytecode.constants[source.index] : nullptr);
  }
  instruction.target = static_cast<int>(calls.size());
  calls.emplace_back(*instruction.primitive, known);
  seeded.push_back(instruction.primitive->is_random ? SeededCall::of(*instruction.primitive, known)
                                                    : nullptr);
}

}  // namespace anf::vm
