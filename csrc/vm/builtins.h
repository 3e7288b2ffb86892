// The IR's own primitives at run time.
#pragma once

#include "vm/bytecode.h"
#include "vm/values.h"

namespace anf::vm {

// Thrown by `exit`. The front end knows what each number means.
struct Exit : std::exception {
  Exit(int64_t number, IValue values) : number(number), values(std::move(values)) {}
  int64_t number;
  IValue values;
};

inline bool is_true(const IValue& value) {
  if (value.isBool()) return value.toBool();
  return value.isTensor() ? value.toTensor().is_nonzero()
                          : to_constant(value).number().value_or(0) != 0;
}

// The operands may be moved from.
IValue run_builtin(const Instruction& instruction, const Bytecode& bytecode,
                   std::vector<IValue>& operands);

// A zero among the operands, or in a list of them.
bool has_zero(const std::vector<IValue>& operands);

}  // namespace anf::vm
