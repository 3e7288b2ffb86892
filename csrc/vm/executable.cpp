#include "vm/executable.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "ops/host.h"
#include "vm/builtins.h"
#include "vm/pool.h"
#include "vm/raw_call.h"
#include "vm/sums.h"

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
    const Code* loop = nullptr;  // The callee, if it is to be repeated.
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
        if (std::ranges::none_of(instruction.guards,
                                 [&](int index) { return is_zero(at(index)); })) {
          run_raw(instruction, &at(0), workspace_.data());
        } else {
          for (const Instruction& step : instruction.slow) execute(step);
        }
        break;
      case Opcode::Integer:
        compute_integer(instruction);
        break;
      case Opcode::Move:
        at(instruction.result) = load(instruction.operands[0]);
        break;
      case Opcode::Entries:
        read_entries(instruction);
        break;
      case Opcode::Branch:
      case Opcode::Loop:
        return enter(instruction);
      case Opcode::Yield:
        return yield(instruction);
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
        at(instruction.result) = take_view(instruction);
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
    release(instruction);
  }

  void release(const Instruction& instruction) {
    for (int index : instruction.releases) recycle(at(index));
  }

  const IValue& peek(const Source& source) {
    return source.is_constant ? executable_.constants_[source.index] : at(source.index);
  }

  IValue take_view(const Instruction& instruction) {
    IValue base = load(instruction.operands[0]);
    if (is_zero(base)) return base;
    return view_of(base.toTensor(), instruction.type.sizes, instruction.type.strides.value(),
                   instruction.offset);
  }

  void compute_integer(const Instruction& instruction) {
    const int64_t a = peek(instruction.operands[0]).toInt();
    const int64_t b = peek(instruction.operands[1]).toInt();
    IValue& result = at(instruction.result);
    int64_t exact = 0;
    switch (instruction.math) {
      case IntegerMath::Add:
      case IntegerMath::Sub:
        if (instruction.math == IntegerMath::Add ? __builtin_add_overflow(a, b, &exact)
                                                 : __builtin_sub_overflow(a, b, &exact)) {
          throw std::overflow_error("an int outgrew 64 bits");
        }
        result = exact;
        break;
      case IntegerMath::Less:
      case IntegerMath::LessEqual:
        result = instruction.math == IntegerMath::Less ? a < b : a <= b;
        break;
      case IntegerMath::Equal:
      case IntegerMath::NotEqual:
        result = (a == b) == (instruction.math == IntegerMath::Equal);
        break;
    }
  }

  void read_entries(const Instruction& instruction) {
    const c10::ArrayRef<IValue> entries = entries_of(peek(instruction.operands[0]));
    auto position = static_cast<size_t>(peek(instruction.operands[1]).toInt());
    for (int index : instruction.results) {
      if (index >= 0) at(index) = position < entries.size() ? entries[position] : zero();
      ++position;
    }
    if (instruction.operands[0].is_last_use) at(instruction.operands[0].index) = IValue();
  }

  void poll() {
    constexpr unsigned kCallsPerPoll = 4096;
    if (++calls_ % kCallsPerPoll == 0 && executable_.host_) executable_.host_->poll();
  }

  void push_frame(const Instruction& call, size_t base, const Code* loop = nullptr) {
    if (callers_.size() >= kMaxCallDepth) {
      throw RecursionError("calls nest deeper than " + std::to_string(kMaxCallDepth));
    }
    callers_.push_back({&call, std::exchange(base_, base), loop});
  }

  void enter(const Instruction& instruction) {
    poll();
    const bool is_loop = instruction.opcode == Opcode::Loop;
    const bool is_taken = is_true(peek(instruction.operands[0]));
    const Code& code =
        bytecode_.codes[is_taken || is_loop ? instruction.target : instruction.otherwise];
    const size_t base = registers_.size();
    registers_.resize(base + code.registers);
    IValue* parameter = &registers_[base];
    for (const Source& source : std::span(instruction.operands).subspan(is_loop ? 0 : 1)) {
      *parameter++ = load(source);
    }
    push_frame(instruction, base, is_loop ? &code : nullptr);
    next_ = code.instructions.data();
    if (is_loop && !is_taken) finish_body(&at(0));
  }

  void yield(const Instruction& instruction) {
    load_operands(instruction);
    if (const Code* loop = callers_.back().loop; loop && is_true(stack_[0])) {
      std::ranges::move(stack_, &at(0));
      next_ = loop->instructions.data();
      poll();
    } else {
      finish_body(stack_.data());
    }
    stack_.clear();
  }

  void finish_body(IValue* results) {
    const Caller caller = callers_.back();
    callers_.pop_back();
    const size_t end = std::exchange(base_, caller.base);
    for (int index : caller.call->results) {
      if (index >= 0) at(index) = std::move(*results);
      ++results;
    }
    registers_.resize(end);
    next_ = caller.call + 1;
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
    poll();
    load_operands(instruction);
    const Closure* closure = capsule<Closure>(stack_[0]);
    TORCH_CHECK_TYPE(closure, "a value that is no function was called");
    const Code& code = bytecode_.codes[closure->code];
    TORCH_CHECK_TYPE(std::ssize(stack_) == code.parameters + 1, code.name, " takes ",
                     code.parameters, " arguments, but was given ", stack_.size() - 1);
    if (instruction.opcode == Opcode::TailCall) {
      registers_.resize(base_);
    } else {
      push_frame(instruction, registers_.size());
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
  const auto prepare = [&](Instruction& instruction) {
    if (instruction.opcode != Opcode::Aten) return;
    std::vector<const Value*> known;
    for (const Source& source : instruction.operands) {
      known.push_back(source.is_constant ? &bytecode_.constants[source.index] : nullptr);
    }
    instruction.target = static_cast<int>(calls_.size());
    calls_.emplace_back(*instruction.primitive, known);
  };
  for (Code& code : bytecode_.codes) {
    for (Instruction& instruction : code.instructions) {
      prepare(instruction);
      std::ranges::for_each(instruction.slow, prepare);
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
