// What every run of one bytecode shares, and so is worked out once.
#pragma once

#include <atomic>

#include "runtime/aten_call.h"
#include "runtime/bindings.h"
#include "runtime/draws.h"
#include "runtime/update.h"

namespace anf::vm {

// Whether a kernel may take more than a few microseconds.
bool takes_long(const Launch& launch, const Bytecode& bytecode);

struct Prepared {
  // Sets the `target` of each instruction that has an entry here.
  explicit Prepared(Bytecode& bytecode);
  ~Prepared() { delete bindings.load(); }

  std::vector<Register> constants;
  std::vector<AtenCall> calls;  // By the `target` of each instruction that may call ATen.
  std::vector<std::unique_ptr<const SeededCall>> seeded;  // Likewise.
  std::vector<Update> updates;                            // Likewise.
  mutable std::vector<std::atomic<int>> starts;  // Of each code, until it has machine code.
  // What the last run left. A run takes it, so one that starts meanwhile makes its own.
  mutable std::atomic<Bindings*> bindings = nullptr;

 private:
  void prepare(Instruction& instruction, const Bytecode& bytecode);
};

}  // namespace anf::vm
