// Functions of the kernel IR that a program's kernels call. They are interpreted until they are all
// compiled together, since LLVM takes several milliseconds to start on a module.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "kernels/cpu/interpreter.h"

namespace anf::kernels::cpu {

class Procedure {
 public:
  explicit Procedure(ir::Function function) : function_(std::move(function)) {}

  void operator()(void* const* arguments) const {
    const Entry entry = entry_.load(std::memory_order_acquire);
    entry ? entry(arguments) : interpret(function_, arguments);
  }

 private:
  friend class Procedures;
  using Entry = int (*)(void* const*);

  ir::Function function_;
  mutable std::atomic<Entry> entry_ = nullptr;
};

class Procedures {
 public:
  // Equal functions are kept once. `cycles` is roughly what its callers will spend in it in a run.
  const Procedure& add(ir::Function function, double cycles);

  bool await_linking() const { return !list_.empty() && !list_.back().entry_.load(); }
  // Whether interpreting them for one run would take longer than compiling them.
  bool repay_compiling_at_once() const;

  std::string text() const;
  std::string to_llvm() const;
  // `code` keeps the functions at these addresses alive. Any thread may be running them meanwhile.
  void link(const uintptr_t* addresses, std::shared_ptr<const void> code) const;

 private:
  std::deque<Procedure> list_;
  double cycles_ = 0;
  size_t values_ = 0;
  mutable std::once_flag linking_;
  mutable std::shared_ptr<const void> code_;
};

}  // namespace anf::kernels::cpu
