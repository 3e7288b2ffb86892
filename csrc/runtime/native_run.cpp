#include "runtime/native_run.h"

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cstring>

#include "kernels/cpu/walk.h"
#include "runtime/columns.h"

namespace anf::vm {
namespace {

using Parameter = NativeLoop::Parameter;
using Sort = Parameter::Sort;

// Nothing may be thrown through machine code.
int run_kernel(const kernels::Kernel* kernel, void* const* pointers) noexcept {
  try {
    kernel->run(pointers);
    return 0;
  } catch (...) {
    return 1;
  }
}

std::vector<std::byte> bits_of(const Elements& from) {
  const auto item_bytes = static_cast<int64_t>(c10::elementSize(from.dtype));
  std::vector<std::byte> bits(c10::multiply_integers(from.sizes) * item_bytes);
  if (bits.empty()) return bits;
  kernels::cpu::Walk(from.sizes, c10::contiguous_strides(from.sizes), from.strides)
      .copy(bits.data(), from.data, item_bytes);
  return bits;
}

bool have_same_bits(const Register& a, const Register& b) {
  const std::optional<Elements> x = a.elements();
  const std::optional<Elements> y = b.elements();
  return x && y && bits_of(*x) == bits_of(*y);
}

class NativeRun {
 public:
  NativeRun(const NativeLoop& loop, const NativeContext& context)
      : loop_(loop),
        context_(context),
        symbols_(context.bindings ? context.bindings->values() : SymbolValues()),
        words_(loop.words),
        lists_(loop.parameters.size()) {}

  bool run(std::span<Register> operands) {
    int64_t largest = 1;
    for (const Size& extent : loop_.extents) largest = std::max(largest, extent.at(symbols_));
    if (largest > NativeLoop::kMaxElements) return false;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!enter(i, operands[i])) return false;
    }
    add_scratch();
    // Some milliseconds' worth.
    if (!run_trips(4 * NativeLoop::kMaxElements / std::max<int64_t>(largest, 16))) return false;
    c10::SmallVector<Register, 16> results(operands.begin(), operands.begin() + loop_.carries);
    for (size_t i = 0; i < results.size(); ++i) leave(i, results[i]);
    for (const auto [carry, other, is_last] : loop_.twins) {
      if (have_same_bits(results[carry], is_last ? results[other] : operands[other])) return false;
    }
    std::ranges::move(results, operands.begin());
    return true;
  }

 private:
  void point(int word, const void* address) { words_[word] = reinterpret_cast<intptr_t>(address); }

  const Layout& layout_of(const Parameter& parameter) const {
    const Layout& layout = *parameter.layout;
    return layout.symbolic ? context_.bindings->layout_of(layout) : layout;
  }

  std::byte* hold_new(const Layout& layout) {
    return held_.emplace_back(Register::empty(layout)).data();
  }

  bool enter(size_t index, Register& given) {
    const Parameter& parameter = loop_.parameters[index];
    if (parameter.sort == Sort::Unused) return true;
    if (parameter.sort == Sort::ReadList) return enter_read_list(parameter, given);
    if (parameter.sort == Sort::GrownList) {
      if (length_of(given) % std::ssize(parameter.fields) != 0) return false;
      constexpr int64_t kFewTrips = 16;
      const int64_t room = std::max(loop_.last_trips.load(std::memory_order_relaxed), kFewTrips);
      lists_[index] = std::make_shared<Columns>(
          parameter.fields, symbols_, room + length_of(given) / std::ssize(parameter.fields));
      const bool fits = lists_[index]->append(entries_of(given));
      words_[parameter.word] = lists_[index]->records;
      return fits;
    }
    if (parameter.sort == Sort::Number) {
      const std::optional<int64_t> word = word_of(given, parameter.type.kind());
      words_[parameter.word] = word.value_or(0);
      return word.has_value();
    }
    return enter_tensor(parameter, given);
  }

  bool enter_tensor(const Parameter& parameter, Register& given) {
    const Layout& layout = layout_of(parameter);
    const bool is_absent = given.is_zero();
    if (is_absent && parameter.present < 0) return false;
    if (parameter.present >= 0) words_[parameter.present] = is_absent ? 0 : 1;
    const std::optional<Elements> from = given.elements();
    if (!is_absent &&
        (!from || from->dtype != layout.dtype || from->sizes != c10::IntArrayRef(layout.sizes))) {
      return false;
    }
    if (parameter.sort == Sort::Invariant && !is_absent) {
      Register& held = held_.emplace_back(given);
      held.conform(layout);
      point(parameter.word, held.data());
      return true;
    }
    // The VM would change a part of such a tensor in place, where this must first copy all of it.
    const bool is_large = layout.elements > NativeLoop::kMaxElements;
    if (is_large && !(context_.runs_once && (is_absent || given.prepare_to_write()))) return false;
    std::byte* data = hold_new(layout);
    point(parameter.word, data);
    if (parameter.spare >= 0) point(parameter.spare, hold_new(layout));
    if (layout.elements == 0) return true;
    if (!is_absent) {
      kernels::cpu::Walk(layout.sizes, layout.strides, from->strides)
          .copy(data, from->data, layout.item_bytes);
    } else if (!is_large) {
      std::memset(data, 0, layout.bytes);  // Stray denormals would slow the work that is dropped.
    }
    return true;
  }

  bool enter_read_list(const Parameter& parameter, const Register& given) {
    std::shared_ptr<const Columns> list = given.holder() ? given.holder()->columns : nullptr;
    if (!list || !list->has(parameter.fields, symbols_)) {
      if (length_of(given) % std::ssize(parameter.fields) != 0) return false;
      const auto copy = std::make_shared<Columns>(parameter.fields, symbols_, 1);
      if (!copy->append(entries_of(given))) return false;
      list = copy;
    }
    words_[parameter.word] = list->records;
    point_to(parameter.fields, list->columns, list->capacity);
    read_.push_back(std::move(list));
    return true;
  }

  void point_to(const std::vector<NativeLoop::Field>& fields, const std::vector<Column>& columns,
                int64_t capacity) {
    for (size_t i = 0; i < fields.size(); ++i) {
      const NativeLoop::Field& field = fields[i];
      if (field.data < 0) continue;
      point(field.data, columns[i].rows.const_data_ptr());
      if (field.present >= 0 && columns[i].present.defined()) {
        point(field.present, columns[i].present.const_data_ptr());
      } else if (field.present >= 0) {
        point(field.present, all_present_.emplace_back(capacity, 1).data());
      }
      for (size_t body = 0; body < field.cases.size(); ++body) {
        point_to(field.cases[body], columns[i].cases[body], capacity);
      }
    }
  }

  void add_scratch() {
    for (const auto& [word, size] : loop_.sizes) words_[word] = size.at(symbols_);
    for (const auto& [word, kernel] : loop_.kernels) point(word, kernel.get());
    if (loop_.run_kernel >= 0) words_[loop_.run_kernel] = reinterpret_cast<intptr_t>(&run_kernel);
    constexpr int64_t kLine = 64;
    int64_t bytes = loop_.scratch_bytes;
    for (const auto& [word, size] : loop_.buffers) {
      words_[word] = std::exchange(bytes, bytes + (size.at(symbols_) + kLine - 1) / kLine * kLine);
    }
    if (bytes == 0) return;
    scratch_ = allocate(DType::Byte, {bytes});
    point(NativeLoop::kScratch, scratch_.mutable_data_ptr());
    for (const auto& buffer : loop_.buffers) words_[buffer.word] += words_[NativeLoop::kScratch];
  }

  bool run_trips(int64_t most_at_once) {
    const auto entry =
        reinterpret_cast<int (*)(int64_t*)>(loop_.code->addresses()[0]);  // NOLINT(*-int-to-ptr)
    for (int64_t trips = 0;; trips += words_[NativeLoop::kFuel]) {
      int64_t fuel = most_at_once;
      for (size_t i = 0; i < lists_.size(); ++i) {
        Columns* list = lists_[i].get();
        if (!list) continue;
        if (list->records == list->capacity) list->reserve(list->capacity + list->capacity / 2);
        point_to(loop_.parameters[i].fields, list->columns, list->capacity);
        fuel = std::min(fuel, list->capacity - list->records);
      }
      words_[NativeLoop::kFuel] = fuel;
      const int status = entry(words_.data());
      int64_t done = 0;
      for (size_t i = 0; i < lists_.size(); ++i) {
        if (!lists_[i]) continue;
        const int64_t records = words_[loop_.parameters[i].word];
        done = records - std::exchange(lists_[i]->records, records);
      }
      if (status == NativeLoop::kFinished)
        loop_.last_trips.store(trips + done, std::memory_order_relaxed);
      if (status != 0) return status == NativeLoop::kFinished;
      context_.poll();
    }
  }

  void leave(size_t index, Register& result) {
    const Parameter& parameter = loop_.parameters[index];
    if (parameter.sort == Sort::Number)
      result = number_in(words_[parameter.word], parameter.type.kind());
    if (parameter.sort == Sort::GrownList) result = as_list(std::move(lists_[index]));
    if (parameter.sort != Sort::Carry) return;
    const Layout& layout = layout_of(parameter);
    if (parameter.present >= 0 && (words_[parameter.present] & 0xff) == 0) {
      result = Register::zero();
    } else if (layout.elements == 0) {
      result = Register::empty(layout);
    } else {
      const auto is_it = [&](const Register& reg) {
        return reg.is_tensor() && reinterpret_cast<intptr_t>(reg.data()) == words_[parameter.word];
      };
      result = std::move(*std::ranges::find_if(held_, is_it));
    }
  }

  const NativeLoop& loop_;
  const NativeContext& context_;
  SymbolValues symbols_;
  c10::SmallVector<int64_t, 128> words_;
  c10::SmallVector<Register, 16> held_;
  std::vector<std::shared_ptr<Columns>> lists_;  // For each parameter, if it grows.
  std::vector<std::shared_ptr<const Columns>> read_;
  std::vector<std::vector<uint8_t>> all_present_;
  at::Tensor scratch_;
};

}  // namespace

bool run_native(const NativeLoop& loop, std::span<Register> operands,
                const NativeContext& context) {
  return NativeRun(loop, context).run(operands);
}

}  // namespace anf::vm
