#include "runtime/executable.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <ctime>

#include "ops/host.h"
#include "ops/number.h"
#include "runtime/bindings.h"
#include "runtime/builtins.h"
#include "runtime/draws.h"
#include "runtime/launch.h"
#include "runtime/native_run.h"
#include "runtime/prepared.h"
#include "runtime/sums.h"

namespace anf::vm {
namespace {

[[noreturn, gnu::noinline]] void refuse_depth() {
  throw RecursionError("calls nest deeper than " + std::to_string(kMaxCallDepth));
}

// By an entry of a list.
int64_t bytes_held(const Register& entry) {
  constexpr auto kOwnBytes = static_cast<int64_t>(sizeof(Register));
  if (entry.layout()) return kOwnBytes + entry.layout()->bytes;
  if (!entry.is_tensor()) return kOwnBytes;
  const at::Tensor tensor = entry.value().toTensor();
  return kOwnBytes + tensor.numel() * tensor.element_size();
}

// In milliseconds. This clock costs a few nanoseconds to read.
int64_t coarse_time() {
  timespec now{};
#ifdef CLOCK_MONOTONIC_COARSE
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

}  // namespace

// One run. A call switches frames inside one loop, so depth costs no native stack.
class Executable::Machine {
 public:
  Machine(const Executable& executable, DrawLog* draws, int64_t list_budget)
      : executable_(executable),
        bytecode_(executable.bytecode_),
        constants_(executable.prepared_->constants.data()),
        workspace_(bytecode_.workspace_bytes),
        list_budget_(list_budget),
        draws_(draws) {
    if (bytecode_.symbols == 0) return;
    bindings_.reset(executable.prepared_->bindings.exchange(nullptr));
    if (!bindings_) bindings_ = std::make_unique<Bindings>(bytecode_);
    bindings_->restart();
  }

  ~Machine() {
    if (bindings_) delete executable_.prepared_->bindings.exchange(bindings_.release());
  }

  IValue run(std::vector<IValue> arguments) {
    const Code& entry = bytecode_.codes[0];
    TORCH_CHECK_TYPE(std::ssize(arguments) == entry.parameters, entry.name, " takes ",
                     entry.parameters, " arguments, but was given ", arguments.size());
    Register* parameter = add_registers(entry);
    for (IValue& argument : arguments) *parameter++ = Register(std::move(argument));
    start(entry);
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
    return std::move(result_).value();
  }

 private:
  struct Caller {
    const Instruction* call;
    size_t base;
    const Code* loop = nullptr;  // The callee, if it is to be repeated.
    int trips_in_vm = 0;         // Those left before its machine code takes over, if it is to.
  };

  // Code is interpreted the first time, unless it has much work, or has symbols because its sizes
  // keep changing. Counts decide, and not the clock.
  [[gnu::always_inline]] void start(const Code& code) {
    std::atomic<int>& starts = executable_.prepared_->starts[&code - bytecode_.codes.data()];
    if (starts.load(std::memory_order_relaxed) < 2) {
      compile_if_due(*code.procedures, starts > 0);
      ++starts;  // Not if Ctrl-C has stopped the compiler.
    }
    next_ = code.instructions.data();
  }

  [[gnu::noinline]] void compile_if_due(const kernels::cpu::Procedures& procedures, bool has_run) {
    if (!executable_.host_ || !procedures.await_linking()) return;
    if (!has_run && bytecode_.symbols == 0 && !procedures.repay_compiling_at_once()) return;
    forget_layouts();  // Python may run a signal's handler.
    if (const auto code = executable_.host_->compile(procedures.to_llvm()))
      procedures.link(code->addresses(), code);
  }

  Register& at(int index) { return frame_[index]; }

  const Register& peek(const Source& source) {
    return source.is_constant ? constants_[source.index] : at(source.index);
  }

  [[gnu::always_inline]] Register load(const Source& source) {
    if (source.is_last_use) return std::move(at(source.index));
    return peek(source);
  }

  void finish_with(const Source& source) {
    if (source.is_last_use) at(source.index).clear();
  }

  // Adds them to a list, with no temporary for any of them.
  template <typename List>
  [[gnu::always_inline]] std::span<Register> load_into(List& list,
                                                       std::span<const Source> sources) {
    list.reserve(list.size() + sources.size());
    Register* const first = list.end();
    for (Register* next = first; const Source& source : sources)
      new (next++) Register(load(source));
    list.set_size(list.size() + sources.size());
    return {first, sources.size()};
  }

  std::span<Register> load_operands(const Instruction& instruction) {
    return load_into(stack_, instruction.operands);
  }

  [[gnu::always_inline]] void execute(const Instruction& instruction) {
    switch (instruction.opcode) {
      case Opcode::Kernel:
        if (std::ranges::none_of(instruction.guards, [&](int i) { return at(i).is_zero(); })) {
          const Launch& launch =
              instruction.recipe ? bindings_->launch_of(instruction) : instruction;
          run_launch(launch, frame_, workspace_);
          if (instruction.recipe ? takes_long(launch, bytecode_) : instruction.is_long)
            poll_if_due();
        } else {
          run_slowly(instruction);
        }
        break;
      case Opcode::Integer:
        compute_integer(instruction);
        break;
      case Opcode::Check:
        check(instruction);
        break;
      case Opcode::Bind:
      case Opcode::BindStride:
        bind(instruction);
        break;
      case Opcode::Length:
        at(instruction.result) = Register::integer(length_of(peek(instruction.operands[0])));
        finish_with(instruction.operands[0]);
        break;
      case Opcode::Present:
        at(instruction.result) = Register::boolean(!peek(instruction.operands[0]).is_zero());
        finish_with(instruction.operands[0]);
        break;
      case Opcode::Append:
        append(instruction);
        break;
      case Opcode::Entries:
        read_entries(instruction);
        break;
      case Opcode::Branch:
      case Opcode::SwitchLayer:
      case Opcode::Loop:
        return enter(instruction);
      case Opcode::Yield:
        return yield(instruction);
      case Opcode::Return:
        return leave(load(instruction.operands[0]));
      default:
        at(instruction.result) = evaluate(instruction);
    }
    for (int index : instruction.releases) at(index).clear(workspace_.blocks());
  }

  [[gnu::noinline]] void run_slowly(const Instruction& fused) {
    if (fused.presences) {
      const Launch& launch = fused.recipe ? bindings_->launch_of(fused) : fused;
      return run_with_absent_inputs(*fused.presences, launch, frame_, workspace_);
    }
    for (int index : fused.kept) at(index).own();
    for (const Instruction& step : fused.slow) execute(step);
  }

  void check(const Instruction& exit) {
    if (!peek(exit.operands[0]).is_true()) at(exit.result) = evaluate(exit);
    for (const Source& source : exit.operands) finish_with(source);
  }

  void bind(const Instruction& instruction) {
    const Register& given = peek(instruction.operands[0]);
    int64_t value = 0;
    if (instruction.operands.size() == 1) {
      value = given.to_int();
    } else {
      const int64_t dim = peek(instruction.operands[1]).to_int();
      value = instruction.opcode == Opcode::Bind ? given.sizes().at(dim)
                                                 : given.value().toTensor().stride(dim);
    }
    bindings_->bind(instruction.target, value);
    finish_with(instruction.operands[0]);
  }

  const Layout& layout_of(const Layout* layout) {
    return layout->symbolic ? bindings_->layout_of(*layout) : *layout;
  }

  Register evaluate(const Instruction& instruction) {
    const std::vector<Source>& operands = instruction.operands;
    switch (instruction.opcode) {
      case Opcode::Evaluate:
        return bindings_->constant(operands[0].index, bytecode_.constants[operands[0].index]);
      case Opcode::Conform: {
        Register value = load(operands[0]);
        value.conform(layout_of(instruction.layout));
        return value;
      }
      case Opcode::View: {
        at(operands[0].index).conform(layout_of(instruction.base_layout));
        const Size& offset = instruction.offset;
        Register view = take_view(load(operands[0]), layout_of(instruction.layout),
                                  bindings_ ? bindings_->value_of(offset) : offset.at({}));
        if (instruction.need == Need::Tensor) view.forget_layout();
        return view;
      }
      case Opcode::Select: {
        const Register& index = peek(operands[2]);
        if (!index.is(Register::Tag::Int)) break;
        Register part =
            take_select(at(operands[0].index), peek(operands[1]).to_int(), index.to_int(),
                        layout_of(instruction.layout), instruction.need);
        if (!part.is_tensor()) break;
        finish_with(operands[0]);
        return part;
      }
      case Opcode::Slice: {
        const Register& start = peek(operands[2]);
        const Register& end = peek(operands[3]);
        const Register& step = peek(operands[4]);
        const auto is_int = [](const Register& x) { return x.is(Register::Tag::Int); };
        if (!is_int(start) || !is_int(end) || !is_int(step) || step.to_int() != 1) break;
        Register part =
            take_slice(at(operands[0].index), peek(operands[1]).to_int(), start.to_int(),
                       end.to_int(), layout_of(instruction.layout), instruction.need);
        if (!part.is_tensor()) break;
        finish_with(operands[0]);
        return part;
      }
      case Opcode::Update: {
        Register result =
            executable_.prepared_->updates[instruction.target](load_operands(instruction));
        stack_.clear();
        return result;
      }
      case Opcode::Item: {
        Register item = peek(operands[0]).item();
        if (item.is(Register::Tag::None)) break;
        finish_with(operands[0]);
        return item;
      }
      case Opcode::Real: {
        const double result = number_functions()[instruction.target].on_floats(
            peek(operands.front()).to_double(), peek(operands.back()).to_double());
        if (std::isfinite(result)) return Register::real(result);
        [[fallthrough]];
      }
      case Opcode::Append:
      case Opcode::Check:
      case Opcode::Builtin: {
        const std::span<Register> loaded = load_operands(instruction);
        if (instruction.primitive->op == Op::Callback) forget_layouts();
        Register result = run_builtin(instruction, bytecode_, loaded, draws_);
        stack_.clear();
        return result;
      }
      default:
        break;
    }
    return call_aten(instruction);
  }

  // The user's code is about to run, and may give a tensor other memory.
  void forget_layouts() {
    for (size_t i = forgotten_; i < top_; ++i) registers_[i].forget_layout();
    forgotten_ = base_;
  }

  [[gnu::always_inline]] void compute_integer(const Instruction& instruction) {
    const int64_t a = peek(instruction.operands.front()).to_int();
    const int64_t b = peek(instruction.operands.back()).to_int();
    Register& result = at(instruction.result);
    int64_t exact = 0;
    bool overflows = false;
    switch (instruction.math) {
      case IntegerMath::Add:
        overflows = __builtin_add_overflow(a, b, &exact);
        break;
      case IntegerMath::Sub:
        overflows = __builtin_sub_overflow(a, b, &exact);
        break;
      case IntegerMath::Mul:
        overflows = __builtin_mul_overflow(a, b, &exact);
        break;
      case IntegerMath::Neg:
        overflows = __builtin_sub_overflow(0, a, &exact);
        break;
      case IntegerMath::Less:
      case IntegerMath::LessEqual:
        result = Register::boolean(instruction.math == IntegerMath::Less ? a < b : a <= b);
        return;
      case IntegerMath::Equal:
      case IntegerMath::NotEqual:
        result = Register::boolean((a == b) == (instruction.math == IntegerMath::Equal));
        return;
    }
    if (overflows) throw NumberLimit("an int of over 64 bits");
    result = Register::integer(exact);
  }

  // The operand, if it is a list that nothing will see after this instruction.
  Holder* dying_list(const Source& source) {
    Holder* list = source.is_last_use ? at(source.index).holder() : nullptr;
    return list && c10::raw::intrusive_ptr::use_count(list) == 1 ? list : nullptr;
  }

  void append(const Instruction& instruction) {
    const std::vector<Source>& operands = instruction.operands;
    if (list_budget_.is_limited()) {
      int64_t bytes = 0;
      for (const Source& source : std::span(operands).subspan(2)) bytes += bytes_held(peek(source));
      list_budget_.charge(bytes);
    }
    const Register& given = peek(operands[0]);
    const bool is_ours = given.is_zero() || dying_list(operands[0]);
    if (!is_ours || std::ssize(entries_of(given)) != peek(operands[1]).to_int()) {
      at(instruction.result) = evaluate(instruction);
      return;
    }
    Register list = given.is_zero() ? Register(c10::make_intrusive<Holder>()) : load(operands[0]);
    Holder::Values& values = list.holder()->entries_to_change();
    for (Register& added : load_into(values, std::span(operands).subspan(2))) added.forget_layout();
    at(instruction.result) = std::move(list);
  }

  // A recursion's residuals are then freed as backward goes, while they are in the cache.
  void take_entries(const Instruction& instruction, Holder::Values& entries) {
    auto position = static_cast<size_t>(peek(instruction.operands[1]).to_int());
    for (int index : instruction.results) {
      if (index >= 0) {
        at(index) = position < entries.size() ? std::move(entries[position]) : Register::zero();
        at(index).prefetch();
      }
      ++position;
    }
    finish_with(instruction.operands[0]);
  }

  void read_entries(const Instruction& instruction) {
    if (Holder* list = dying_list(instruction.operands[0]))
      return take_entries(instruction, list->entries_to_change());
    const std::span<const Register> entries = entries_of(peek(instruction.operands[0]));
    auto position = static_cast<size_t>(peek(instruction.operands[1]).to_int());
    uint64_t borrowed = instruction.borrowed;
    const size_t ahead =
        2 * instruction.results.size();  // Backward reads a list of residuals from its end.
    for (int index : instruction.results) {
      if (position - ahead < entries.size()) entries[position - ahead].prefetch();
      if (index >= 0 && position >= entries.size()) {
        at(index) = Register::zero();
      } else if (index >= 0) {
        at(index) = borrowed % 2 == 1 ? entries[position].borrow() : entries[position];
      }
      ++position;
      borrowed /= 2;
    }
    finish_with(instruction.operands[0]);
  }

  // Ctrl-C is looked for after each operator that may be long, and after every few trips or calls.
  [[gnu::always_inline]] void poll() {
    constexpr unsigned kCallsPerLook = 32;
    if (++calls_ % kCallsPerLook == 0) poll_if_due();
  }

  [[gnu::noinline]] void poll_if_due() {
    constexpr int64_t kMilliseconds = 50;  // A poll may have to wait 5 ms for the GIL.
    const int64_t now = coarse_time();
    if (now - polled_at_ < kMilliseconds || !executable_.host_) return;
    polled_at_ = now;
    forget_layouts();
    executable_.host_->poll();
  }

  // Empty registers, past those in use.
  Register* add_registers(const Code& code) {
    const size_t first = std::exchange(top_, top_ + code.registers);
    if (registers_.size() < top_) {
      registers_.resize(top_);
      frame_ = registers_.data() + base_;
    }
    return registers_.data() + first;
  }

  void clear_frame() {
    for (Register& reg : std::span(frame_, top_ - base_)) {
      reg.clear(workspace_.blocks());
    }
    top_ = base_;
  }

  [[gnu::always_inline]] void push_frame(const Instruction& call, Register* frame,
                                         const Code* loop = nullptr) {
    if (callers_.size() >= kMaxCallDepth) refuse_depth();
    callers_.push_back({&call, base_, loop});
    frame_ = frame;
    base_ = frame - registers_.data();
  }

  void pop_frame() {
    clear_frame();
    const Caller caller = callers_.back();
    callers_.pop_back();
    base_ = caller.base;
    frame_ = registers_.data() + base_;
    forgotten_ = std::min(forgotten_, base_);
    next_ = caller.call + 1;
  }

  static int chosen_body(const Instruction& instruction, const Register& choice) {
    const std::vector<int>& bodies = instruction.bodies;
    if (instruction.opcode != Opcode::SwitchLayer) return choice.is_true() ? bodies[0] : bodies[1];
    TORCH_CHECK_INDEX(choice.to_int() >= 0 && choice.to_int() < std::ssize(bodies),
                      "list index out of range");
    return bodies[choice.to_int()];
  }

  bool is_outermost() const { return callers_.size() == 1; }

  // Ends the innermost loop if it has no trips left, or if its machine code doesn't give up.
  [[gnu::noinline]] bool finish_loop() {
    const Caller caller = callers_.back();
    const std::span<Register> state(frame_, caller.loop->parameters);
    const NativeContext context{bindings_.get(), is_outermost(), [this] { poll_if_due(); }};
    if (state[0].is_true() && !run_native(*caller.loop->native, state, context)) return false;
    for (size_t i = 0; const int result : caller.call->results) {
      if (result >= 0) registers_[caller.base + result] = std::move(state[i]);
      ++i;
    }
    pop_frame();
    return true;
  }

  // Says whether the loop that has just been entered is left to the VM, for now or to its end.
  bool stays_in_vm(const Code& body) {
    if (!frame_[0].is_true()) return !finish_loop();
    if (!body.native) return true;
    if (is_outermost() || !body.native->is_slow_to_start) return !finish_loop();
    // An inner loop often makes a trip or two, as where a solver fills in the times that it passed.
    constexpr int kFewTrips = 3;
    callers_.back().trips_in_vm = kFewTrips;
    return true;
  }

  void enter(const Instruction& instruction) {
    poll();
    const bool is_loop = instruction.opcode == Opcode::Loop;
    const Code& code =
        bytecode_.codes[is_loop ? instruction.bodies[0]
                                : chosen_body(instruction, peek(instruction.operands[0]))];
    Register* const frame = add_registers(code);
    Register* parameter = frame;
    for (const Source& source : std::span(instruction.operands).subspan(is_loop ? 0 : 1)) {
      new (parameter++) Register(load(source));  // It is empty.
    }
    push_frame(instruction, frame, is_loop ? &code : nullptr);
    if (!is_loop || stays_in_vm(code)) start(code);
  }

  void yield(const Instruction& instruction) {
    const std::vector<Source>& operands = instruction.operands;
    Caller& caller = callers_.back();
    if (!caller.loop || !peek(operands[0]).is_true()) {
      Register* outer = registers_.data() + caller.base;
      const int* result = caller.call->results.data();
      for (const Source& source : operands) {
        if (*result >= 0) outer[*result] = load(source);
        ++result;
      }
      pop_frame();
      return;
    }
    if (instruction.reads_overwritten) {
      std::ranges::move(load_operands(instruction), frame_);
      stack_.clear();
    } else {
      Register* carry = frame_;
      for (const Source& source : operands) *carry++ = load(source);
    }
    const int left = std::exchange(caller.trips_in_vm, std::max(caller.trips_in_vm - 1, 0));
    if (left == 1 && finish_loop()) return;
    start(*caller.loop);
    poll();
  }

  Register call_aten(const Instruction& instruction) {
    const AtenCall& call = executable_.prepared_->calls[instruction.target];
    arguments_.reserve(instruction.operands.size());
    bool is_absorbed = false;
    for (size_t i = 0; i < instruction.operands.size(); ++i) {
      const Source& source = instruction.operands[i];
      is_absorbed |= has_zero(peek(source));
      if (source.is_constant) {
        arguments_.push_back(call.constant(i));
        continue;
      }
      // Later readers then see the memory that ATen's views do.
      if (Register& reg = at(source.index); reg.is(Register::Tag::Block))
        reg = Register(reg.value());
      arguments_.push_back(load(source).value());
    }
    const auto run = [&] { return is_absorbed ? Register::zero() : Register(call(arguments_)); };
    const bool is_kept = !draws_.is_idle() && instruction.primitive->happens_once();
    const auto& seeded = executable_.prepared_->seeded;
    Register result =
        is_kept
            ? draws_.next(run, is_absorbed ? nullptr : seeded[instruction.target].get(), arguments_)
            : run();
    arguments_.clear();
    poll_if_due();
    return result;
  }

  void leave(Register result) {
    result_ = std::move(result);
    clear_frame();
    next_ = nullptr;
  }

  const Executable& executable_;
  const Bytecode& bytecode_;
  const Register* constants_;
  Workspace workspace_;
  ListBudget list_budget_;
  std::unique_ptr<Bindings> bindings_;        // Only if there are symbols.
  c10::SmallVector<Register, 64> registers_;  // Of every frame. Those from top_ on are empty.
  c10::SmallVector<Register, 16> stack_;      // The operands of the current instruction.
  std::vector<IValue> arguments_;             // The same, for ATen.
  c10::SmallVector<Caller, 16> callers_;
  Register* frame_ = nullptr;
  size_t base_ = 0, top_ = 0;
  size_t forgotten_ =
      0;  // The registers below this haven't changed since their layouts were forgotten.
  const Instruction* next_ = nullptr;
  unsigned calls_ = 0;
  int64_t polled_at_ = coarse_time();
  Draws draws_;
  Register result_;
};

Executable::Executable(Bytecode bytecode, std::shared_ptr<Host> host)
    : bytecode_(std::move(bytecode)),
      host_(std::move(host)),
      prepared_(std::make_shared<Prepared>(bytecode_)) {}

IValue Executable::run(std::vector<IValue> arguments, DrawLog* draws, int64_t list_budget) const {
  RECORD_USER_SCOPE("anf::run");
  const c10::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  return Machine(*this, draws, list_budget).run(std::move(arguments));
}

}  // namespace anf::vm
