#include "runtime/shortcuts.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "kernels/cpu/routines.h"
#include "ops/picks.h"
#include "runtime/memory.h"
#include "runtime/sums.h"

namespace anf::vm {
namespace {

using kernels::cpu::Picks;

constexpr int64_t kSmall = 16'384;  // Elements. Past this, ATen's threads may pay.

bool is_simple(const IValue& value) {
  return value.isTensor() && value.toTensor().is_cpu() && is_plain(value.toTensor()) &&
         value.toTensor().storage().data() != nullptr &&
         !c10::impl::TorchDispatchModeTLS::any_modes_set();
}

bool is_small(const IValue& value) {
  return is_simple(value) && value.toTensor().is_contiguous() && value.toTensor().numel() > 0 &&
         value.toTensor().numel() <= kSmall;
}

bool is_real(const at::Tensor& tensor) { return is_float_or_double(tensor.scalar_type()); }

bool select(std::vector<IValue>& x, IValue& result) {
  if (!is_simple(x[0]) || !x[1].isInt() || !x[2].isInt()) return false;
  const at::Tensor& self = x[0].toTensor();
  const int64_t dim = x[1].toInt();
  if (dim < 0 || dim >= self.dim()) return false;
  const int64_t index = x[2].toInt() + (x[2].toInt() < 0 ? self.size(dim) : 0);
  if (index < 0 || index >= self.size(dim)) return false;
  result = slice_of(self, dim, index);
  return true;
}

// The rows of a contiguous tensor that a vector of indices names, if all are in range.
std::optional<Picks> rows_of(const IValue& self, const IValue& index) {
  constexpr int64_t kMaxElements = 1 << 18;  // Past this, ATen's threads may pay.
  if (!is_simple(self) || !is_simple(index)) return std::nullopt;
  const at::Tensor& table = self.toTensor();
  const at::Tensor& rows = index.toTensor();
  if (!is_real(table) || !table.is_contiguous() || table.dim() == 0 || table.numel() == 0 ||
      rows.dim() != 1 || rows.numel() == 0 || !rows.is_contiguous() ||
      rows.scalar_type() != DType::Long) {
    return std::nullopt;
  }
  const Picks found{rows.const_data_ptr<int64_t>(), rows.numel(), table.numel() / table.size(0)};
  const bool is_ours = std::max(found.count * found.width, table.numel()) <= kMaxElements ||
                       at::get_num_threads() == 1;
  return is_ours && are_below(found, table.size(0)) ? std::optional(found) : std::nullopt;
}

// Graph libraries spread one index over each whole row, to suit gather and scatter_add. This gives
// the vector that was spread, or else none.
IValue spread_vector(const IValue& self, const IValue& index) {
  if (!is_simple(self) || !is_simple(index)) return {};
  const at::Tensor& table = self.toTensor();
  const at::Tensor& spread = index.toTensor();
  if (spread.dim() == 0 || spread.dim() != table.dim()) return {};
  for (int64_t d = 1; d < spread.dim(); ++d) {
    if (spread.size(d) != table.size(d) || (spread.size(d) != 1 && spread.stride(d) != 0))
      return {};
  }
  return view_of(spread, spread.sizes().slice(0, 1), spread.strides().slice(0, 1), 0);
}

template <typename Work>
void for_dtype(const at::Tensor& tensor, Work work) {
  tensor.scalar_type() == DType::Float ? work(0.0F) : work(0.0);
}

void pick(const Picks& picks, const at::Tensor& to, const at::Tensor& from, bool adds) {
  using kernels::Element;
  const Element element = to.scalar_type() == DType::Float ? Element::F32 : Element::F64;
  kernels::cpu::routines().picks(element, adds)(picks, to.mutable_data_ptr(),
                                                from.const_data_ptr());
}

// The same, if `source` has a row for each of them.
std::optional<Picks> rows_for(const IValue& self, const IValue& index, const IValue& source) {
  const std::optional<Picks> rows = rows_of(self, index);
  if (!rows || !is_simple(source)) return std::nullopt;
  const at::Tensor& part = source.toTensor();
  const at::Tensor& table = self.toTensor();
  if (!part.is_contiguous() || part.dtype() != table.dtype() || part.dim() != table.dim() ||
      part.size(0) != rows->count || part.sizes().slice(1) != table.sizes().slice(1)) {
    return std::nullopt;
  }
  return rows;
}

bool add_rows(IValue& self, const IValue& index, const IValue& source, IValue& result) {
  const std::optional<Picks> rows = rows_for(self, index, source);
  if (!rows) return false;
  const at::Tensor& table = self.toTensor();
  const at::Tensor sum = is_sole_owner(table) ? std::move(self).toTensor() : clone_of(table);
  pick(*rows, sum, source.toTensor(), true);
  result = sum;
  return true;
}

bool is_int(const IValue& value, int64_t number) {
  return value.isInt() && value.toInt() == number;
}

IValue only_index(const IValue& indices) {
  const bool has_one = indices.isTuple() && indices.toTupleRef().elements().size() == 1;
  return has_one ? indices.toTupleRef().elements()[0] : IValue();
}

bool pick_rows(const PickSpelling* spelling, std::vector<IValue>& x, IValue& result) {
  const auto is = [&](size_t i, int64_t number) {
    return x[i].isBool() ? int64_t{x[i].toBool()} == number : is_int(x[i], number);
  };
  if (!spelling->is_plain(is)) return false;
  IValue index = x[spelling->indices()];
  if (spelling->indexing == Indexing::Subscripts) index = only_index(index);
  if (spelling->indexing == Indexing::Elements) index = spread_vector(x[0], index);
  if (spelling->adds) return add_rows(x[0], index, x[spelling->terms()], result);
  result = gather_rows(x[0], index);
  return !result.isNone();
}

template <bool kNeedsAll>
bool holds(std::vector<IValue>& x, IValue& result) {
  if (!is_small(x[0]) || x[0].toTensor().scalar_type() != DType::Bool) return false;
  const std::span flags(static_cast<const uint8_t*>(x[0].toTensor().const_data_ptr()),
                        x[0].toTensor().numel());
  const auto unset = std::ranges::count(flags, 0);
  const at::Tensor found = allocate(DType::Bool, {});
  *found.mutable_data_ptr<bool>() = kNeedsAll ? unset == 0 : unset < std::ssize(flags);
  result = found;
  return true;
}

// (scores, classes, weight, reduction, ignored), for a plain mean in which no class is ignored.
std::optional<Picks> classes_of(std::span<const IValue> x) {
  if (!is_small(x[0]) || !is_small(x[1]) || !x[2].isNone() || !is_int(x[3], 1) || !x[4].isInt()) {
    return std::nullopt;
  }
  const at::Tensor& scores = x[0].toTensor();
  const at::Tensor& classes = x[1].toTensor();
  if (!is_real(scores) || scores.dim() != 2 || classes.dim() != 1 ||
      classes.numel() != scores.size(0) || classes.scalar_type() != DType::Long) {
    return std::nullopt;
  }
  const Picks found{classes.const_data_ptr<int64_t>(), classes.numel(), scores.size(1)};
  const auto counts = [&](int64_t i) { return i >= 0 && i < found.width && i != x[4].toInt(); };
  return std::all_of(found.indices, found.indices + found.count, counts) ? std::optional(found)
                                                                         : std::nullopt;
}

bool likelihood(std::vector<IValue>& x, IValue& result) {
  const std::optional<Picks> rows = classes_of(x);
  if (!rows) return false;
  const at::Tensor& scores = x[0].toTensor();
  for_dtype(scores, [&]<typename T>(T) {
    const auto number = [&](double value) {
      at::Tensor made = allocate(scores.scalar_type(), {});
      *made.mutable_data_ptr<T>() = static_cast<T>(value);
      return made;
    };
    const T* from = scores.const_data_ptr<T>();
    double sum = 0;
    for (int64_t i = 0; i < rows->count; ++i) sum -= from[i * rows->width + rows->indices[i]];
    const auto count = static_cast<double>(rows->count);
    result = c10::ivalue::Tuple::create(number(sum / count), number(count));
  });
  return true;
}

// (dout, as above, the count of classes)
bool likelihood_backward(std::vector<IValue>& x, IValue& result) {
  const std::optional<Picks> rows = classes_of(std::span(x).subspan(1));
  const auto is_number = [&](const IValue& value) {
    return is_simple(value) && value.toTensor().dim() == 0 &&
           value.toTensor().dtype() == x[1].toTensor().dtype();
  };
  if (!rows || !is_number(x[0]) || !is_number(x[6])) return false;
  const at::Tensor found = allocate(x[1].toTensor().scalar_type(), {rows->count, rows->width});
  for_dtype(found, [&]<typename T>(T) {
    const T share = -*x[0].toTensor().const_data_ptr<T>() / *x[6].toTensor().const_data_ptr<T>();
    T* to = found.mutable_data_ptr<T>();
    std::fill_n(to, found.numel(), 0);
    for (int64_t i = 0; i < rows->count; ++i) to[i * rows->width + rows->indices[i]] = share;
  });
  result = found;
  return true;
}

}  // namespace

IValue gather_rows(const IValue& self, const IValue& index) {
  const std::optional<Picks> rows = rows_of(self, index);
  if (!rows) return {};
  const at::Tensor& table = self.toTensor();
  c10::DimVector sizes(table.sizes());
  sizes[0] = rows->count;
  const at::Tensor found = allocate(table.scalar_type(), sizes);
  pick(*rows, found, table, false);
  return found;
}

bool write_rows(const IValue& self, const IValue& index, const IValue& source) {
  const std::optional<Picks> rows = rows_for(self, index, source);
  if (!rows) return false;
  const at::Tensor& table = self.toTensor();
  auto* to = static_cast<std::byte*>(table.mutable_data_ptr());
  const auto* from = static_cast<const std::byte*>(source.toTensor().const_data_ptr());
  const int64_t bytes = rows->width * table.element_size();
  for (int64_t i = 0; i < rows->count; ++i)
    std::memcpy(to + rows->indices[i] * bytes, from + i * bytes, bytes);
  return true;
}

Shortcut find_shortcut(std::string_view name) {
  if (const PickSpelling* spelling = find_pick_spelling(name))
    return std::bind_front(pick_rows, spelling);
  if (name == "all") return holds<true>;
  if (name == "any") return holds<false>;
  if (name == "select.int") return select;
  if (name == "nll_loss_forward") return likelihood;
  return name == "nll_loss_backward" ? likelihood_backward : nullptr;
}

}  // namespace anf::vm
