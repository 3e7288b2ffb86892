#include "runtime/native_run.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cstring>

#include "kernels/cpu/tasks.h"
#include "kernels/cpu/walk.h"
#include "runtime/columns.h"
#include "runtime/device_loop.h"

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
    for (const Size& extent : loop_.extents) largest_ = std::max(largest_, extent.at(symbols_));
    if (largest_ > NativeLoop::kManyElements && largest_ > NativeLoop::most_elements())
      return false;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!enter(i, operands[i])) return false;
    }
    for (const auto& [word, size] : loop_.sizes) words_[word] = size.at(symbols_);
    for (const auto& [word, kernel] : loop_.kernels) point(word, kernel.get());
    if (loop_.run_kernel >= 0) words_[loop_.run_kernel] = reinterpret_cast<intptr_t>(&run_kernel);
    if (loop_.pause >= 0) {
      words_[loop_.pause] = reinterpret_cast<intptr_t>(&pause);
      point(loop_.pause + 1, this);
    }
    if (loop_.lanes) largest_ = std::max(largest_, cut_lanes(*loop_.lanes));
    add_scratch();
    words_[NativeLoop::kPatience] = most_at_once_ =
        kernels::cpu::divide_up(4 * NativeLoop::kManyElements, std::max<int64_t>(largest_, 16));
    const bool is_finished = run_trips();
    if (error_) std::rethrow_exception(error_);
    if (!is_finished) return false;
    c10::SmallVector<Register, 16> results(operands.begin(), operands.begin() + loop_.carries);
    for (size_t i = 0; i < results.size(); ++i) leave(i, results[i]);
    for (const auto [carry, other, is_last] : loop_.twins) {
      if (have_same_bits(results[carry], is_last ? results[other] : operands[other])) return false;
    }
    std::ranges::move(results, operands.begin());
    return true;
  }

 private:
  using Words = c10::SmallVector<int64_t, 128>;

  // For every block of lanes.
  void point(int word, const void* address) {
    words_[word] = reinterpret_cast<intptr_t>(address);
    for (Words& block : later_blocks_) block[word] = words_[word];
  }

  Words& words_of(int64_t block) { return block == 0 ? words_ : later_blocks_[block - 1]; }
  static std::byte* address_in(int64_t word) { return std::bit_cast<std::byte*>(word); }

  // Gives each block its words and its own carries. Returns a block's count of elements.
  int64_t cut_lanes(const NativeLoop::Lanes& lanes) {
    using kernels::cpu::divide_up;
    constexpr int64_t kLeastForTask = 512, kMostInCache = 8192, kLine = 16;  // Elements.
    const int64_t count = lanes.count.at(symbols_);
    const int64_t elements = count * lanes.widest;
    tasks_ = kernels::cpu::task_count(
        std::max<int64_t>(std::min(elements / kLeastForTask, count / kLine), 1));
    const int64_t wanted = tasks_ * divide_up(elements, tasks_ * kMostInCache);
    const int64_t each =
        kernels::cpu::round_up(divide_up(count, std::max<int64_t>(wanted, 1)), kLine);
    words_[lanes.first] = 0;
    words_[lanes.units] = std::min(each, count) / lanes.unit;
    for (int64_t first = each; first < count; first += each) {
      Words& block = later_blocks_.emplace_back(words_);
      block[lanes.first] = first;
      block[lanes.units] = std::min(each, count - first) / lanes.unit;
      for (const Parameter& carry : loop_.parameters) {
        if (carry.sort != Sort::Carry || carry.has_lanes) continue;
        const Layout& layout = layout_of(carry);
        std::byte* own = hold_new(layout);
        if (layout.elements > 0 && carry.is_sum) std::memset(own, 0, layout.bytes);
        if (layout.elements > 0 && !carry.is_sum)
          std::memcpy(own, address_in(words_[carry.word]), layout.bytes);
        block[carry.word] = reinterpret_cast<intptr_t>(own);
        if (carry.spare >= 0) block[carry.spare] = reinterpret_cast<intptr_t>(hold_new(layout));
      }
    }
    return each * lanes.widest;
  }

  // Every block makes the same trips, since no test of the loop's reads a lane.
  int run_blocks(int64_t fuel) {
    const auto entry = std::bit_cast<int (*)(int64_t*)>(loop_.code->addresses()[0]);
    const int64_t blocks = std::ssize(later_blocks_) + 1;
    for (int64_t block = 0; block < blocks; ++block) words_of(block)[NativeLoop::kFuel] = fuel;
    if (blocks == 1) return entry(words_.data());
    std::vector<int> statuses(blocks);
    kernels::cpu::run_tasks(tasks_, [&](int64_t task) {
      for (int64_t block = blocks * task / tasks_; block < blocks * (task + 1) / tasks_; ++block) {
        place_scratch(words_of(block), task);
        statuses[block] = entry(words_of(block).data());
      }
    });
    return statuses[0];
  }

  // In the order of the blocks, so that timing has no effect on the result.
  void add_up_blocks(const Parameter& carry, const Layout& layout) {
    if (later_blocks_.empty() || layout.elements == 0) return;
    const kernels::cpu::Walk walk(layout.sizes, layout.strides, layout.strides);
    const auto element =
        layout.dtype == DType::Float ? kernels::Element::F32 : kernels::Element::F64;
    for (const Words& block : later_blocks_)
      walk.add(address_in(words_[carry.word]), address_in(block[carry.word]), element);
  }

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
      const int64_t trips = loop_.last_trips.load(std::memory_order_relaxed);
      const int64_t room = parameter.most_added ? kFewTrips : std::max(trips, kFewTrips);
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
    const bool is_large = layout.elements > std::max(NativeLoop::kManyElements, largest_);
    if (is_large && !parameter.has_lanes &&
        !(context_.runs_once && (is_absent || given.prepare_to_write())))
      return false;
    std::byte* data = hold_new(layout);
    point(parameter.word, data);
    if (parameter.spare >= 0) point(parameter.spare, hold_new(layout));
    if (layout.elements == 0) return true;
    if (!is_absent) {
      kernels::cpu::Walk(layout.sizes, layout.strides, from->strides)
          .copy(data, from->data, layout.item_bytes);
    } else if (!is_large || parameter.has_lanes) {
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
      if (field.inner.empty()) continue;
      const Columns& inner = *columns[i].inner;
      words_[field.records] = inner.records;
      words_[field.capacity] = inner.capacity;
      point_to(field.inner, inner.columns, inner.capacity);
    }
  }

  // Notes what inner loops have added to the lists in these columns. One that is full gets more
  // room, if `grows`. No trip is then writing to it, since each starts by making sure of room.
  void count_inner_records(const std::vector<NativeLoop::Field>& fields,
                           const std::vector<Column>& columns, bool grows) {
    for (size_t i = 0; i < fields.size(); ++i) {
      if (fields[i].inner.empty()) continue;
      Columns& inner = *columns[i].inner;
      inner.records = words_[fields[i].records];
      count_inner_records(fields[i].inner, inner.columns, grows);
      if (!grows || inner.records < inner.capacity) continue;
      inner.reserve(2 * inner.capacity);
      words_[fields[i].capacity] = inner.capacity;
      point_to(fields[i].inner, inner.columns, inner.capacity);
    }
  }

  static int pause(NativeRun* run, void* /*words*/) noexcept {
    try {
      for (size_t i = 0; i < run->lists_.size(); ++i) {
        if (const Columns* list = run->lists_[i].get())
          run->count_inner_records(run->loop_.parameters[i].fields, list->columns, true);
      }
      run->words_[NativeLoop::kPatience] = run->most_at_once_;
      run->context_.poll();
      return 0;
    } catch (...) {
      run->error_ = std::current_exception();
      return 1;
    }
  }

  void add_scratch() {
    int64_t bytes = loop_.scratch_bytes;
    for (const auto& [word, size] : loop_.buffers) {
      buffer_offsets_.push_back(bytes);
      bytes += kernels::cpu::round_up(size.at(symbols_), kernels::cpu::kCacheLine);
    }
    if (bytes > 0) scratch_ = allocate(DType::Byte, {tasks_, bytes});
    place_scratch(words_, 0);
  }

  void place_scratch(Words& words, int64_t task) const {
    if (!scratch_.defined()) return;
    words[NativeLoop::kScratch] =
        reinterpret_cast<intptr_t>(scratch_.const_data_ptr()) + task * scratch_.size(1);
    for (size_t i = 0; i < loop_.buffers.size(); ++i)
      words[loop_.buffers[i].word] = words[NativeLoop::kScratch] + buffer_offsets_[i];
  }

  bool run_trips() {
    for (int64_t trips = 0;;) {
      int64_t fuel = most_at_once_;
      for (size_t i = 0; i < lists_.size(); ++i) {
        Columns* list = lists_[i].get();
        if (!list) continue;
        // A list that seldom grows must not stay nearly full, or each call would make one trip.
        const std::optional<int64_t> most = loop_.parameters[i].most_added;
        const int64_t least_room = most ? *most + list->capacity / 4 : 1;
        if (list->capacity - list->records < least_room)
          list->reserve(list->capacity + std::max(list->capacity / 2, least_room));
        point_to(loop_.parameters[i].fields, list->columns, list->capacity);
        fuel = std::min(fuel, (list->capacity - list->records) / most.value_or(1));
      }
      const int status = run_blocks(fuel);
      trips += fuel - words_[NativeLoop::kFuel];
      for (size_t i = 0; i < lists_.size(); ++i) {
        if (!lists_[i]) continue;
        lists_[i]->records = words_[loop_.parameters[i].word];
        count_inner_records(loop_.parameters[i].fields, lists_[i]->columns, false);
      }
      if (status == NativeLoop::kFinished) loop_.last_trips.store(trips, std::memory_order_relaxed);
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
    if (parameter.is_sum) add_up_blocks(parameter, layout);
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
  Words words_;  // Of the whole loop, or of its first block of lanes.
  std::vector<Words> later_blocks_;
  int64_t largest_ = 1;  // The elements of a nest.
  int64_t tasks_ = 1;
  int64_t most_at_once_ = 0;  // Some milliseconds' worth of trips.
  std::exception_ptr error_;  // Of a pause.
  c10::SmallVector<Register, 16> held_;
  std::vector<std::shared_ptr<Columns>> lists_;  // For each parameter, if it grows.
  std::vector<std::shared_ptr<const Columns>> read_;
  std::vector<std::vector<uint8_t>> all_present_;
  at::Tensor scratch_;  // A row for each task.
  c10::SmallVector<int64_t, 8> buffer_offsets_;
};

}  // namespace

int64_t NativeLoop::most_elements() { return kManyElements * (at::get_num_threads() > 2 ? 1 : 32); }

bool run_native(const NativeLoop& loop, std::span<Register> operands,
                const NativeContext& context) {
  if (loop.on_device) return run_on_device(loop, operands, context);
  return NativeRun(loop, context).run(operands);
}

}  // namespace anf::vm
