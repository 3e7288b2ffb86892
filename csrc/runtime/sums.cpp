#include "runtime/sums.h"

#include <ATen/ops/add.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <cstring>

#include "kernels/cpu/walk.h"
#include "runtime/columns.h"

namespace anf::vm {
namespace {

using kernels::cpu::Walk;

at::Tensor tensor_in(Register reg) { return std::move(reg).value().toTensor(); }

// Its elements, if they are real and few enough to walk.
std::optional<Elements> walkable(const Register& reg) {
  const std::optional<Elements> found = reg.elements();
  if (!found || !is_float_or_double(found->dtype)) return {};
  const int64_t count = c10::multiply_integers(found->sizes);
  return count > 0 && count <= kernels::cpu::kMaxWalk ? found : std::nullopt;
}

// Adds to memory that may be written, and says whether it could.
bool add_raw(const Elements& sum, const Register& addend) {
  const std::optional<Elements> part = walkable(addend);
  if (!part || part->dtype != sum.dtype || part->sizes != sum.sizes) return false;
  const auto element = sum.dtype == DType::Float ? kernels::Element::F32 : kernels::Element::F64;
  Walk(sum.sizes, sum.strides, part->strides).add(sum.data, part->data, element);
  return true;
}

bool can_add_to(const at::Tensor& sum, const at::Tensor& part) {
  return is_sole_owner(sum) && sum.is_non_overlapping_and_dense() && is_plain(part) &&
         sum.dtype() == part.dtype();
}

Register add_tensors(Register a, Register b) {
  if (!a.prepare_to_write()) std::swap(a, b);
  if (a.prepare_to_write()) {
    if (const auto sum = a.elements(); sum && add_raw(*sum, b)) return a;
  }
  const at::Tensor sum = tensor_in(std::move(a));
  const at::Tensor part = tensor_in(std::move(b));
  if (!can_add_to(sum, part) || sum.sizes() != part.sizes()) return Register(at::add(sum, part));
  return Register(sum.add_(part));
}

Holder::Values& own_entries(Register& list) {
  if (!list.holder() || c10::raw::intrusive_ptr::use_count(list.holder()) > 1) {
    auto copy = c10::make_intrusive<Holder>();
    copy->values.assign(entries_of(list).begin(), entries_of(list).end());
    list = Register(std::move(copy));
  }
  return list.holder()->entries_to_change();
}

void add_to_entry(Register& entry, Register value) {
  entry = accumulate(std::move(entry), std::move(value));
  entry.forget_layout();
}

// Residuals nest as deep as a recursion went, so this keeps its own stack.
Register add_lists(Register a, Register b) {
  std::vector<std::pair<Register*, Register>> todo;
  todo.emplace_back(&a, std::move(b));
  while (!todo.empty()) {
    auto [sum, part] = std::move(todo.back());
    todo.pop_back();
    Holder::Values& entries = own_entries(*sum);
    const std::span<const Register> added = entries_of(part);
    if (entries.size() < added.size()) entries.resize(added.size(), Register::zero());
    for (size_t i = 0; i < added.size(); ++i) {
      if (entries[i].holder() && added[i].holder()) {
        todo.emplace_back(&entries[i], added[i]);
      } else {
        add_to_entry(entries[i], added[i]);
      }
    }
  }
  return a;
}

std::optional<Register> stack_raw(std::span<const Register> entries, const Register& model,
                                  int64_t dim, int64_t count) {
  const std::optional<Elements> first = walkable(model);
  // From four dimensions on, ATen may choose another memory format.
  if (!first || first->sizes.size() > 2 || dim > std::ssize(first->sizes)) return std::nullopt;
  Ints sizes = first->sizes.vec();
  sizes.insert(sizes.begin() + dim, count);
  const bool has_gaps =
      std::ssize(entries) < count || std::ranges::any_of(entries, &Register::is_zero);
  const at::Tensor whole =
      has_gaps ? zeros_on_cpu(first->dtype, sizes) : allocate(first->dtype, sizes);
  const c10::DimVector strides = without(whole.strides(), dim);
  auto* to = static_cast<std::byte*>(whole.mutable_data_ptr());
  for (const Register& entry : entries) {
    if (!entry.is_zero()) {
      const std::optional<Elements> from = entry.elements();
      if (!from || from->dtype != first->dtype || from->sizes != first->sizes) return std::nullopt;
      Walk(from->sizes, strides, from->strides).copy(to, from->data, whole.element_size());
    }
    to += whole.stride(dim) * whole.element_size();
  }
  return Register(whole);
}

// A list that machine code has made is stacked already.
std::optional<Register> stack_column(const Register& list, int64_t dim, int64_t count) {
  const Columns* stacked = list.holder() ? list.holder()->columns.get() : nullptr;
  if (!stacked || stacked->columns.size() != 1 || stacked->records != count) return std::nullopt;
  const Column& column = stacked->columns[0];
  if (column.kind != Kind::Tensor || column.present.defined() || dim >= column.rows.dim())
    return std::nullopt;
  const at::Tensor rows = column.rows.narrow(0, 0, count).movedim(0, dim);
  if (!rows.is_cpu()) return Register(rows.clone(at::MemoryFormat::Contiguous));
  return Register(allocate(rows.scalar_type(), rows.sizes()).copy_(rows));
}

}  // namespace

Ints integers_in(const Register& tuple) {
  Ints values;
  for (const IValue& element : tuple.items()) values.push_back(element.toInt());
  return values;
}

at::Tensor clone_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !is_plain(tensor) || !tensor.is_contiguous() || tensor.numel() == 0 ||
      tensor.numel() > kernels::cpu::kMaxWalk || !tensor.storage().data() ||
      c10::impl::TorchDispatchModeTLS::any_modes_set()) {
    return tensor.clone();
  }
  const at::Tensor copy = allocate(tensor.scalar_type(), tensor.sizes());
  std::memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), tensor.nbytes());
  return copy;
}

at::Tensor zeros_on_cpu(DType dtype, c10::IntArrayRef sizes) {
  const at::Tensor zeros = allocate(dtype, sizes);
  if (zeros.numel() > 0) std::memset(zeros.mutable_data_ptr(), 0, zeros.nbytes());
  return zeros;
}

Register accumulate(Register a, Register b) {
  if (a.is_zero() || b.is_zero()) return std::move(a.is_zero() ? b : a);
  if (a.is_tensor()) return add_tensors(std::move(a), std::move(b));
  if (a.holder()) return add_lists(std::move(a), std::move(b));
  std::vector<Register> sums;
  for (IValue& term : unpack_tuple(std::move(a).value())) {
    sums.push_back(accumulate(Register(std::move(term)), Register(b.items().at(sums.size()))));
  }
  return Register::tuple(sums);
}

Register list_add(Register list, int64_t index, std::span<Register> values) {
  TORCH_CHECK_INDEX(index >= 0, "list index out of range");
  Holder::Values& entries = own_entries(list);
  if (std::ssize(entries) == index) {
    for (Register& value : values) entries.emplace_back(std::move(value)).forget_layout();
    return list;
  }
  if (entries.size() < index + values.size())
    entries.resize(index + values.size(), Register::zero());
  for (Register& value : values) add_to_entry(entries[index++], std::move(value));
  return list;
}

Register list_stack(const Register& list, int64_t dim, const Register& sizes) {
  const int64_t count = integers_in(sizes).at(dim);
  if (auto whole = stack_column(list, dim, count)) return std::move(*whole);
  const std::span<const Register> all = entries_of(list);
  const std::span<const Register> entries = all.first(std::min<int64_t>(count, std::ssize(all)));
  const auto present = std::ranges::find_if_not(entries, &Register::is_zero);
  if (present == entries.end()) return Register::zero();
  if (auto whole = stack_raw(entries, *present, dim, count)) return std::move(*whole);
  std::vector<at::Tensor> slices;
  slices.reserve(count);
  for (const Register& entry : entries) slices.push_back(tensor_in(entry));
  slices.resize(count);
  at::Tensor blank;
  for (at::Tensor& slice : slices) {
    if (slice.defined()) continue;
    if (!blank.defined()) blank = tensor_in(*present).new_zeros(present->sizes());
    slice = blank;
  }
  return Register(at::stack(slices, dim));
}

Register list_unbind(Register whole, int64_t dim) {
  const bool is_simple = whole.elements().has_value();
  const at::Tensor tensor = tensor_in(std::move(whole));
  if (is_simple && dim == 0 && tensor.is_contiguous())
    return as_list(std::make_shared<Columns>(tensor));
  if (tensor.is_cuda() && is_plain(tensor))
    return as_list(std::make_shared<Columns>(tensor.movedim(dim, 0)));
  auto list = c10::make_intrusive<Holder>();
  if (is_simple && dim >= 0 && dim < tensor.dim()) {
    for (int64_t i = 0; i < tensor.size(dim); ++i)
      list->values.emplace_back(slice_of(tensor, dim, i));
  } else {
    for (at::Tensor& slice : tensor.unbind(dim)) list->values.emplace_back(std::move(slice));
  }
  return Register(std::move(list));
}

}  // namespace anf::vm
