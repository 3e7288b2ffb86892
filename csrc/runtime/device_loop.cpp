#include "runtime/device_loop.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#include "kernels/cpu/interpreter.h"
#include "runtime/columns.h"
#include "runtime/list_budget.h"

namespace anf::vm {
namespace {

class DeviceRun {
 public:
  DeviceRun(const NativeLoop& loop, const NativeContext& context)
      : loop_(loop),
        plan_(*loop.on_device),
        context_(context),
        device_(plan_.kernel->device()),
        symbols_(context.bindings ? context.bindings->values() : SymbolValues()),
        lanes_(plan_.lanes.at(symbols_)),
        words_(loop.words),
        lists_(loop.parameters.size()) {}

  bool run(std::span<Register> operands) {
    if (lanes_ == 0) return false;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!enter(i, operands[i])) return false;
    }
    for (const auto& [word, size] : loop_.sizes) words_[word] = size.at(symbols_);
    point_to_lists(false);
    Ints last = words_;
    if (!run_control(last)) return false;
    const int64_t trips = last[plan_.trips];

    for (size_t i = 0; i < loop_.carries; ++i) {
      if (loop_.parameters[i].sort == Sort::GrownList) make_list(i, operands[i], trips);
    }
    if (has_numbers_to_list_) {
      point_to_lists(false);
      Ints again = words_;
      again[plan_.writes] = 1;
      run_control(again);
    }
    point_to_lists(true);
    std::vector<Register> results = launch(trips);
    for (size_t i = 0; i < loop_.carries; ++i) leave(i, last, results[i], operands[i]);
    return true;
  }

 private:
  using Field = NativeLoop::Field;
  using Parameter = NativeLoop::Parameter;
  using Sort = Parameter::Sort;

  static int64_t address_of(const at::Tensor& tensor) {
    return tensor.defined() ? reinterpret_cast<intptr_t>(tensor.const_data_ptr()) : 0;
  }

  at::Tensor on_device(DType dtype, c10::IntArrayRef sizes) const {
    return at::empty(sizes, at::device(device_).dtype(dtype));
  }

  const Layout& layout_of(const Parameter& parameter) const {
    const Layout& layout = *parameter.layout;
    return layout.symbolic ? context_.bindings->layout_of(layout) : layout;
  }

  // Undefined unless it is a plain one of this type, with any strides.
  at::Tensor tensor_in(const Register& given, const TensorType& type) const {
    if (!given.is_tensor()) return {};
    at::Tensor tensor = given.value().toTensor();
    const bool fits = is_plain(tensor) && tensor.device() == device_ &&
                      tensor.scalar_type() == type.dtype && tensor.storage().data() &&
                      tensor.sizes() == c10::IntArrayRef(evaluate(type.sizes, symbols_));
    return fits ? tensor : at::Tensor();
  }

  bool enter(size_t index, const Register& given) {
    const Parameter& parameter = loop_.parameters[index];
    if (parameter.sort == Sort::Unused) return true;
    if (parameter.sort == Sort::ReadList) return enter_read_list(index, given);
    if (parameter.sort == Sort::GrownList) return enter_grown_list(parameter, given);
    if (parameter.sort == Sort::Number) {
      const std::optional<int64_t> word = word_of(given, parameter.type.kind());
      words_[parameter.word] = word.value_or(0);
      return word.has_value();
    }
    if (given.is_zero()) return parameter.present >= 0;
    if (parameter.present >= 0) words_[parameter.present] = 1;
    const at::Tensor tensor = tensor_in(given, *parameter.type.tensor());
    if (!tensor.defined()) return false;
    Register& held = held_.emplace_back(tensor);
    if (parameter.sort == Sort::Invariant) {
      held.conform(layout_of(parameter));
      words_[parameter.word] = reinterpret_cast<intptr_t>(held.data());
    } else {
      words_[parameter.word] = address_of(tensor);
      std::ranges::copy(tensor.strides(), words_.begin() + plan_.strides[index]);
    }
    return true;
  }

  // It must be in columns already. Copying its entries there would cost what the VM's trips do.
  bool enter_read_list(size_t index, const Register& given) {
    const Parameter& parameter = loop_.parameters[index];
    if (length_of(given) == 0) return true;
    const Columns* list = given.holder()->columns.get();
    if (!list || !list->has(parameter.fields, symbols_)) return false;
    words_[parameter.word] = list->records;
    std::vector<Column>& columns = lists_[index] = list->columns;
    for (size_t i = 0; i < columns.size(); ++i) {
      const Field& field = parameter.fields[i];
      if (field.type.is_number() && !columns[i].device_numbers.defined()) return false;
      if (field.type.tensor()) columns[i].rows = columns[i].rows.contiguous();
    }
    return true;
  }

  // It may start with a few tensors, as a trajectory starts with its first point.
  bool enter_grown_list(const Parameter& parameter, const Register& given) {
    constexpr int64_t kFewEntries = 8;
    const int64_t length = length_of(given);
    const int64_t width = std::ssize(parameter.fields);
    if (width == 0 || length > kFewEntries || length % width != 0) return false;
    for (int64_t i = 0; i < length; ++i) {
      const Field& field = parameter.fields[i % width];
      if (!field.type.tensor() || field.present >= 0 ||
          !tensor_in(entries_of(given)[i], *field.type.tensor()).defined()) {
        return false;
      }
    }
    words_[parameter.word] = length / width;
    return true;
  }

  Column make_column(const Field& field, int64_t records) {
    Column column{field.type.kind()};
    if (const TensorType* type = field.type.tensor()) {
      Ints sizes = evaluate(type->sizes, symbols_);
      sizes.insert(sizes.begin(), records);
      ListBudget::charge_current(c10::multiply_integers(sizes) *
                                 static_cast<int64_t>(c10::elementSize(type->dtype)));
      column.rows = on_device(type->dtype, sizes);
    } else if (column.kind != Kind::Zero) {
      column.rows = allocate(DType::Long, {records});
      column.device_numbers = on_device(DType::Long, {records});
    }
    if (field.present >= 0) {
      column.present = allocate(DType::Bool, {records});
      column.device_present = on_device(DType::Bool, {records});
    }
    has_numbers_to_list_ |= column.device_numbers.defined() || column.device_present.defined();
    return column;
  }

  void make_list(size_t index, const Register& given, int64_t trips) {
    const Parameter& parameter = loop_.parameters[index];
    std::vector<Column>& columns = lists_[index];
    for (const Field& field : parameter.fields)
      columns.push_back(make_column(field, words_[parameter.word] + trips));
    const int64_t width = std::ssize(columns);
    for (int64_t i = 0; const Register& entry : entries_of(given)) {
      slice_of(columns[i % width].rows, 0, i / width).copy_(entry.value().toTensor());
      ++i;
    }
  }

  // Each side has its own copy of a list's numbers and presences. The host reads no element.
  void point_to_lists(bool for_device) {
    for (size_t index = 0; index < lists_.size(); ++index) {
      for (size_t i = 0; const Column& column : lists_[index]) {
        const Field& field = loop_.parameters[index].fields[i++];
        if (field.data < 0) continue;
        const bool is_mirrored = for_device && column.kind != Kind::Tensor;
        words_[field.data] = address_of(is_mirrored ? column.device_numbers : column.rows);
        if (field.present >= 0)
          words_[field.present] = address_of(for_device ? column.device_present : column.present);
      }
    }
  }

  // Says whether the loop came to its end.
  bool run_control(Ints& words) const {
    constexpr int64_t kTripsBetweenPolls = 4096;
    words[NativeLoop::kFuel] = kTripsBetweenPolls;
    while (true) {
      const int status =
          loop_.code
              ? std::bit_cast<int (*)(int64_t*)>(loop_.code->addresses()[0])(words.data())
              : kernels::cpu::interpret(plan_.control, reinterpret_cast<void**>(words.data()));
      if (status != 0) return status == NativeLoop::kFinished;
      context_.poll();
    }
  }

  // Gives the last value of each carry that is a tensor.
  std::vector<Register> launch(int64_t trips) {
    std::vector<Register> results(loop_.carries);
    std::vector<void*> terms;
    std::vector<void*> sums;
    for (size_t i = 0; i < loop_.carries; ++i) {
      const Parameter& carry = loop_.parameters[i];
      if (carry.sort != Sort::Carry) continue;
      const Layout& layout = layout_of(carry);
      std::byte* const result = (results[i] = Register::empty_tensor(layout)).data();
      words_[carry.spare] = reinterpret_cast<intptr_t>(result);
      if (!carry.is_sum) continue;
      const at::Tensor rows = on_device(layout.dtype, {layout.elements, lanes_});
      held_.emplace_back(rows);
      words_[carry.spare] = address_of(rows);
      for (int64_t k = 0; k < layout.elements; ++k) {
        terms.push_back(static_cast<std::byte*>(rows.data_ptr()) + k * lanes_ * layout.item_bytes);
        sums.push_back(result + k * layout.item_bytes);
      }
    }
    words_[NativeLoop::kFuel] = trips;
    constexpr int kThreads = DeviceLoop::kBlockThreads;
    plan_.kernel->launch((lanes_ + kThreads - 1) / kThreads, kThreads, words_);
    terms.insert(terms.end(), sums.begin(), sums.end());
    if (plan_.add_up) plan_.add_up(symbols_)->run(terms.data());
    return results;
  }

  void leave(size_t index, const Ints& last, Register& tensor, Register& result) {
    const Parameter& parameter = loop_.parameters[index];
    if (parameter.sort == Sort::Number) {
      result = number_in(last[parameter.word], parameter.type.kind());
    } else if (parameter.sort == Sort::GrownList) {
      const int64_t records = last[parameter.word];
      const auto list = std::make_shared<Columns>(std::vector<Field>(), symbols_, records);
      list->columns = std::move(lists_[index]);
      list->records = records;
      result = as_list(list);
    } else if (parameter.sort == Sort::Carry) {
      const bool is_absent =
          parameter.present >= 0 && !number_in(last[parameter.present], Kind::Bool).is_true();
      result = is_absent ? Register::zero() : std::move(tensor);
    }
  }

  const NativeLoop& loop_;
  const DeviceLoop& plan_;
  const NativeContext& context_;
  Device device_;
  SymbolValues symbols_;
  int64_t lanes_;
  Ints words_;  // As they are before the first trip.
  // The allocator orders reuse by stream, so these may be freed while the kernel still runs.
  std::vector<Register> held_;
  std::vector<std::vector<Column>> lists_;  // For each parameter.
  bool has_numbers_to_list_ = false;
};

}  // namespace

bool run_on_device(const NativeLoop& loop, std::span<Register> operands,
                   const NativeContext& context) {
  return DeviceRun(loop, context).run(operands);
}

}  // namespace anf::vm
