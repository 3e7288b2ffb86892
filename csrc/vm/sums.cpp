#include "vm/sums.h"

#include <ATen/ops/add.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "vm/pool.h"

namespace anf::vm {
namespace {

template <typename T>
void add_elements(T* __restrict sum, const T* __restrict part, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) sum[i] += part[i];
}

// Adds a small contiguous tensor to contiguous memory, and says whether it could.
bool add_raw(const at::Tensor& sum, int64_t offset, const at::Tensor& part) {
  constexpr int64_t kSmall = 2048;  // Past this, ATen's wider vectors repay its call.
  if (part.numel() > kSmall || !part.is_cpu() || !sum.is_cpu() || !is_plain(part) ||
      sum.dtype() != part.dtype() || !sum.is_contiguous() || !part.is_contiguous()) {
    return false;
  }
  const auto add = [&]<typename T>(T) {
    add_elements(static_cast<T*>(sum.mutable_data_ptr()) + offset,
                 static_cast<const T*>(part.const_data_ptr()), part.numel());
    return true;
  };
  if (sum.scalar_type() == DType::Float) return add(0.0F);
  return sum.scalar_type() == DType::Double && add(0.0);
}

bool can_add_to(const at::Tensor& sum, const at::Tensor& part) {
  return is_sole_owner(sum) && sum.is_non_overlapping_and_dense() && is_plain(part) &&
         sum.dtype() == part.dtype();
}

IValue add_tensors(IValue a, IValue b) {
  if (!can_add_to(a.toTensor(), b.toTensor())) std::swap(a, b);
  const at::Tensor& sum = a.toTensor();
  const at::Tensor& part = b.toTensor();
  if (!can_add_to(sum, part) || sum.sizes() != part.sizes()) return at::add(sum, part);
  if (!add_raw(sum, 0, part)) sum.add_(part);
  recycle(b);
  return a;
}

std::vector<IValue>& own_entries(IValue& list) {
  if (!list.isCapsule() || list.use_count() > 1) list = list_of(entries_of(list).vec());
  return holder(list).values;
}

// Tapes nest as deep as a recursion went, so this keeps its own stack.
IValue add_lists(IValue a, IValue b) {
  std::vector<std::pair<IValue*, IValue>> todo;
  todo.emplace_back(&a, std::move(b));
  while (!todo.empty()) {
    auto [sum, part] = std::move(todo.back());
    todo.pop_back();
    std::vector<IValue>& entries = own_entries(*sum);
    const c10::ArrayRef<IValue> added = entries_of(part);
    if (entries.size() < added.size()) entries.resize(added.size(), zero());
    for (size_t i = 0; i < added.size(); ++i) {
      if (entries[i].isCapsule() && added[i].isCapsule()) {
        todo.emplace_back(&entries[i], added[i]);
      } else {
        entries[i] = accumulate(std::move(entries[i]), added[i]);
      }
    }
  }
  return a;
}

std::vector<int64_t> integers(const IValue& tuple) {
  std::vector<int64_t> values;
  for (const IValue& element : tuple.toTupleRef().elements()) values.push_back(element.toInt());
  return values;
}

}  // namespace

IValue accumulate(IValue a, IValue b) {
  if (is_zero(a) || is_zero(b)) return std::move(is_zero(a) ? b : a);
  if (a.isTensor()) return add_tensors(std::move(a), std::move(b));
  if (const Env* env = capsule<Env>(b)) return env_add(a, env->keys, env->values);
  if (a.isCapsule()) return add_lists(std::move(a), std::move(b));
  std::vector<IValue> sums = unpack_tuple(std::move(a));
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = accumulate(std::move(sums[i]), b.toTupleRef().elements().at(i));
  }
  return c10::ivalue::Tuple::create(std::move(sums));
}

IValue add_at(std::vector<IValue>& x) {
  if (is_zero(x[1])) return std::move(x[0]);
  const at::Tensor& part = x[1].toTensor();
  if (is_zero(x[0])) {
    x[0] = part.new_zeros(integers(x[2]));
  } else if (!can_add_to(x[0].toTensor(), part)) {
    // The sum takes after the part, which may be batched.
    x[0] = is_plain(part) ? x[0].toTensor().clone(at::MemoryFormat::Contiguous)
                          : part.new_zeros(integers(x[2])).add(x[0].toTensor());
  }
  const at::Tensor& sum = x[0].toTensor();
  const int64_t dim = x[3].toInt();
  const int64_t start = x[4].toInt();
  if (!x[6].isNone()) {
    sum.slice(dim, start, x[5].toInt(), x[6].toInt()).add_(part);
  } else if (const int64_t row = start < 0 ? start + sum.size(dim) : start;
             dim != 0 || row < 0 || row >= sum.size(0) || sum.sizes().slice(1) != part.sizes() ||
             !add_raw(sum, row * part.numel(), part)) {
    sum.select(dim, start).add_(part);
  }
  recycle(x[1]);
  return std::move(x[0]);
}

IValue env_add(const IValue& env, c10::ArrayRef<int64_t> keys, c10::ArrayRef<IValue> values) {
  auto sum = c10::make_intrusive<Env>();
  if (const Env* held = capsule<Env>(env)) {
    sum->keys = held->keys;
    sum->values = held->values;
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto position =
        static_cast<size_t>(std::ranges::find(sum->keys, keys[i]) - sum->keys.begin());
    if (position < sum->keys.size()) {
      sum->values[position] = accumulate(std::move(sum->values[position]), values[i]);
    } else {
      sum->keys.push_back(keys[i]);
      sum->values.push_back(values[i]);
    }
  }
  return IValue::make_capsule(std::move(sum));
}

IValue list_of(std::vector<IValue> entries) {
  auto list = c10::make_intrusive<Holder>();
  list->values = std::move(entries);
  return IValue::make_capsule(std::move(list));
}

IValue list_add(IValue list, int64_t index, std::span<IValue> values) {
  TORCH_CHECK_INDEX(index >= 0, "list index out of range");
  std::vector<IValue>& entries = own_entries(list);
  if (std::ssize(entries) == index) {
    entries.insert(entries.end(), std::make_move_iterator(values.begin()),
                   std::make_move_iterator(values.end()));
    return list;
  }
  if (entries.size() < index + values.size()) entries.resize(index + values.size(), zero());
  for (IValue& value : values) {
    IValue& entry = entries[index++];
    entry = accumulate(std::move(entry), std::move(value));
  }
  return list;
}

IValue list_stack(const IValue& list, int64_t dim, const IValue& sizes) {
  const c10::ArrayRef<IValue> all = entries_of(list);
  const auto count = static_cast<size_t>(integers(sizes).at(dim));
  const c10::ArrayRef<IValue> entries = all.slice(0, std::min(count, all.size()));
  const auto* present = std::ranges::find_if_not(entries, is_zero);
  if (present == entries.end()) return zero();
  std::vector<at::Tensor> slices;
  slices.reserve(count);
  for (const IValue& entry : entries) slices.push_back(entry.toTensor());
  slices.resize(count);
  at::Tensor blank;
  for (at::Tensor& slice : slices) {
    if (slice.defined()) continue;
    if (!blank.defined()) blank = present->toTensor().new_zeros(present->toTensor().sizes());
    slice = blank;
  }
  return at::stack(slices, dim);
}

}  // namespace anf::vm
