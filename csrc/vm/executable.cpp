#include "vm/executable.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "ops/host.h"
#include "vm/builtins.h"
#include "vm/raw_call.h"

namespace anf::vm {

// One run. A call switches frames inside one loop, so depth costs no native stack.
class Executable::Machine {
 public:
  explicit Machine(const Executable& executable)
      : executable_(executable),
        bytecode_(executable.bytecode_),
        workspace_(bytecode_.workspace_bytes) {}

  IValue run(std::vector<IValue> arguments) {
    const Code& entry = bytecode_.codes[0];
    TORCH_CHECK_TYPE(std::ssize(arguments) == entry.parameters, entry.name, " takes ",
                     entry.parameters, " arguments, but was given ", arguments.size());
    registers_ = std::move(arguments);
    registers_.resize(entry.registers);
    next_ = entry.instructions.data();
    const Instruction* current = nullptr;
    try {
      while (next_) execute(*(current = next_++));
    } catch (c10::Error& error) {
      if (current->origin.file) {
        const bool is_backward = current->origin.role == Role::Backward;
        error.add_context((is_backward ? "in the gradient of " : "at ") + current->origin.str());
      }
      throw;
    }
    return std::move(result_);
  }

 private:
  struct Caller {
    const Instruction* call;
    size_t base;
  };

  IValue& at(int index) { return registers_[base_ + index]; }

  IValue load(const Source& source) {
    if (source.is_constant) return executable_.constants_[source.index];
    return source.is_last_use ? std::move(at(source.index)) : at(source.index);
  }

  void load_operands(const Instruction& instruction) {
    for (const Source& source : instruction.operands) stack_.push_back(load(source));
  }

  void execute(const Instruction& instruction) {
    switch (instruction.opcode) {
      case Opcode::Raw:
        run_raw(instruction, &at(0), workspace_.data());
        break;
      case Opcode::Conform:
        conform(at(instruction.result), instruction.type);
        break;
      case Opcode::Aten:
        at(instruction.result) = call_aten(instruction);
        break;
      case Opcode::Builtin:
        load_operands(instruction);
        at(instruction.result) = run_builtin(instruction, bytecode_, stack_);
        break;
      case Opcode::View:
        at(instruction.result) =
            view_of(load(instruction.operands[0]).toTensor(), instruction.type.sizes,
                    instruction.type.strides.value(), instruction.offset);
        break;
      case Opcode::Closure:
        at(instruction.result) = make_closure(instruction);
        break;
      case Opcode::Call:
      case Opcode::TailCall:
        call(instruction);
        break;
      case Opcode::Return:
        leave(load(instruction.operands[0]));
        break;
    }
    stack_.clear();
    for (int index : instruction.releases) at(index) = IValue();
  }

  IValue call_aten(const Instruction& instruction) {
    const AtenCall& call = executable_.calls_[instruction.target];
    for (size_t i = 0; i < instruction.operands.size(); ++i) {
      const Source& source = instruction.operands[i];
      stack_.push_back(source.is_constant ? call.constant(i) : load(source));
    }
    return has_zero(stack_) ? zero() : call(stack_);
  }

  IValue make_closure(const Instruction& instruction) {
    auto closure = c10::make_intrusive<Closure>();
    closure->code = instruction.target;
    for (const Source& source : instruction.operands) closure->values.push_back(load(source));
    return IValue::make_capsule(std::move(closure));
  }

  void call(const Instruction& instruction) {
    constexpr unsigned kCallsPerPoll = 4096;
    if (++calls_ % kCallsPerPoll == 0 && executable_.host_) executable_.host_->poll();
    load_operands(instruction);
    const Closure* closure = capsule<Closure>(stack_[0]);
    TORCH_CHECK_TYPE(closure, "a value that is no function was called");
    const Code& code = bytecode_.codes[closure->code];
    TORCH_CHECK_TYPE(std::ssize(stack_) == code.parameters + 1, code.name, " takes ",
                     code.parameters, " arguments, but was given ", stack_.size() - 1);
    if (instruction.opcode == Opcode::TailCall) {
      registers_.resize(base_);
    } else {
      if (callers_.size() >= kMaxCallDepth) {
        throw RecursionError("calls nest deeper than " + std::to_string(kMaxCallDepth));
      }
      callers_.push_back({&instruction, std::exchange(base_, registers_.size())});
    }
    std::move(stack_.begin() + 1, stack_.end(), std::back_inserter(registers_));
    registers_.insert(registers_.end(), closure->values.begin(), closure->values.end());
    registers_.resize(base_ + code.registers);
    next_ = code.instructions.data();
  }

  void leave(IValue result) {
    registers_.resize(base_);
    if (callers_.empty()) {
      result_ = std::move(result);
      next_ = nullptr;
      return;
    }
    const Caller caller = callers_.back();
    callers_.pop_back();
    base_ = caller.base;
    at(caller.call->result) = std::move(result);
    next_ = caller.call + 1;
  }

  const Executable& executable_;
  const Bytecode& bytecode_;
  Workspace workspace_;
  std::vector<IValue> registers_;  // Of every frame.
  std::vector<IValue> stack_;      // The operands of the current instruction.
  std::vector<Caller> callers_;
  size_t base_ = 0;
  const Instruction* next_ = nullptr;
  unsigned calls_ = 0;
  IValue result_;
};

Executable::Executable(Bytecode bytecode, std::shared_ptr<Host> host)
    : bytecode_(std::move(bytecode)), host_(std::move(host)) {
  // A constant outlives the mode that it was made in.
  const c10::InferenceMode normal_tensors(false);
  for (const Value& constant : bytecode_.constants) constants_.push_back(to_runtime(constant));
  for (Code& code : bytecode_.codes) {
    for (Instruction& instruction : code.instructions) {
      if (instruction.opcode != Opcode::Aten) continue;
      std::vector<const Value*> known;
      for (const Source& source : instruction.operands) {
        known.push_back(source.is_constant ? &bytecode_.constants[source.index] : nullptr);
      }
      instruction.target = static_cast<int>(calls_.size());
      calls_.emplace_back(*instruction.primitive, known);
    }
  }
}

IValue Executable::run(std::vector<IValue> arguments) const {
  RECORD_USER_SCOPE("anf::run");
  const c10::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  return Machine(*this).run(std::move(arguments));
}

}  // namespace anf::vm
