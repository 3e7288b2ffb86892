// Bytecode, ready to run.
#pragma once

#include "vm/aten_call.h"
#include "vm/bytecode.h"

namespace anf::vm {

// Of calls and branches that are under way. Frames live on the heap, so this only stops runaway
// recursion.
inline constexpr size_t kMaxCallDepth = 1'000'000;

class RecursionError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Immutable, so any number of threads may run it at once.
class Executable {
 public:
  Executable(Bytecode bytecode, std::shared_ptr<Host> host);

  // Runs below autograd and autocast. Errors from operators name the user's file and line.
  IValue run(std::vector<IValue> arguments) const;

  const Bytecode& bytecode() const { return bytecode_; }

 private:
  class Machine;

  Bytecode bytecode_;
  std::shared_ptr<Host> host_;
  std::vector<IValue> constants_;
  std::vector<AtenCall> calls_;  // By the `target` of each Aten instruction.
};

}  // namespace anf::vm
