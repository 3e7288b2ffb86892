// Bytecode, ready to run.
#pragma once

#include "runtime/bytecode.h"
#include "runtime/list_budget.h"
#include "runtime/values.h"

namespace anf::vm {

struct DrawLog;
struct Prepared;

// Of calls and branches that are under way. Frames live on the heap, so this only stops runaway
// recursion.
inline constexpr size_t kMaxCallDepth = 1'000'000;

class RecursionError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Thrown by `exit`. The front end knows what each number means.
struct Exit : std::exception {
  Exit(int64_t number, IValue values) : number(number), values(std::move(values)) {}
  int64_t number;
  IValue values;
};

// Immutable, so any number of threads may run it at once.
class Executable {
 public:
  Executable(Bytecode bytecode, std::shared_ptr<Host> host);

  // Runs below autograd and autocast. Errors from operators name the user's file and line.
  IValue run(std::vector<IValue> arguments, DrawLog* draws = nullptr,
             int64_t list_budget = ListBudget::kUnlimited) const;

  const Bytecode& bytecode() const { return bytecode_; }

 private:
  class Machine;

  Bytecode bytecode_;
  std::shared_ptr<Host> host_;
  std::shared_ptr<const Prepared> prepared_;
};

}  // namespace anf::vm
