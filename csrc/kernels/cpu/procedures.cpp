#include "kernels/cpu/procedures.h"

#include <bit>

#include "kernels/cpu/routines.h"
#include "kernels/ir/llvm.h"

namespace anf::kernels::cpu {

const Procedure& Procedures::add(ir::Function function, double cycles) {
  cycles_ += cycles;
  for (const Procedure& known : list_) {
    if (known.function_ == function) return known;
  }
  values_ += function.types.size();
  return list_.emplace_back(std::move(function));
}

bool Procedures::repay_compiling_at_once() const {
  // In cycles of machine code: how much slower the interpreter is, and what LLVM takes.
  constexpr double kSlowdown = 100, kForModule = 1e7, kForValue = 1e5;
  return cycles_ * kSlowdown > kForModule + kForValue * static_cast<double>(values_);
}

std::string Procedures::text() const {
  std::string text;
  for (const Procedure& procedure : list_) text += print(procedure.function_);
  return text;
}

std::string Procedures::to_llvm() const {
  std::vector<const ir::Function*> functions;
  for (const Procedure& procedure : list_) functions.push_back(&procedure.function_);
  return ir::to_llvm(functions, routines().library);
}

void Procedures::link(const uintptr_t* addresses, std::shared_ptr<const void> code) const {
  std::call_once(linking_, [&] {
    code_ = std::move(code);
    for (const Procedure& procedure : list_)
      procedure.entry_.store(std::bit_cast<Procedure::Entry>(*addresses++),
                             std::memory_order_release);
  });
}

}  // namespace anf::kernels::cpu
