#include "vm/shortcuts.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <cmath>
#include <cstring>

#include "vm/pool.h"

namespace anf::vm {
namespace {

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

bool select(std::vector<IValue>& x, IValue& result) {
  if (!is_simple(x[0]) || !x[1].isInt() || !x[2].isInt()) return false;
  const at::Tensor& self = x[0].toTensor();
  const int64_t dim = x[1].toInt();
  if (dim < 0 || dim >= self.dim()) return false;
  const int64_t index = x[2].toInt() + (x[2].toInt() < 0 ? self.size(dim) : 0);
  if (index < 0 || index >= self.size(dim)) return false;
  c10::DimVector sizes(self.sizes());
  c10::DimVector strides(self.strides());
  sizes.erase(sizes.begin() + dim);
  strides.erase(strides.begin() + dim);
  result = view_of(self, sizes, strides, index * self.stride(dim));
  return true;
}

bool cat(std::vector<IValue>& x, IValue& result) {
  if (!x[0].isTuple() || !x[1].isInt()) return false;
  const auto& parts = x[0].toTupleRef().elements();
  if (parts.empty() || !std::all_of(parts.begin(), parts.end(), is_small)) return false;
  const at::Tensor& first = parts[0].toTensor();
  const int64_t dim = x[1].toInt() + (x[1].toInt() < 0 ? first.dim() : 0);
  // From four dimensions on, ATen may choose another memory format.
  if (dim < 0 || dim >= first.dim() || first.dim() > 3) return false;
  Shape sizes = first.sizes().vec();
  sizes[dim] = 0;
  for (const IValue& part : parts) {
    const at::Tensor& tensor = part.toTensor();
    if (tensor.dtype() != first.dtype() || tensor.dim() != first.dim()) return false;
    for (int64_t d = 0; d < first.dim(); ++d) {
      if (d != dim && tensor.size(d) != sizes[d]) return false;
    }
    sizes[dim] += tensor.size(dim);
  }
  const int64_t rows = c10::multiply_integers(first.sizes().slice(0, dim));
  const at::Tensor joined =
      allocate(TensorType::dense(first.scalar_type(), c10::kCPU, std::move(sizes)));
  const size_t row_bytes = joined.nbytes() / rows;
  auto* start = static_cast<std::byte*>(joined.mutable_data_ptr());
  for (const IValue& part : parts) {
    const size_t bytes = part.toTensor().nbytes() / rows;
    const auto* from = static_cast<const std::byte*>(part.toTensor().const_data_ptr());
    for (int64_t row = 0; row < rows; ++row)
      std::memcpy(start + row * row_bytes, from + row * bytes, bytes);
    start += bytes;
  }
  result = joined;
  return true;
}

bool item(std::vector<IValue>& x, IValue& result) {
  if (!is_simple(x[0]) || x[0].toTensor().numel() != 1) return false;
  const at::Tensor& self = x[0].toTensor();
  if (self.scalar_type() == DType::Bool) result = *self.const_data_ptr<bool>();
  if (self.scalar_type() == DType::Float) result = double{*self.const_data_ptr<float>()};
  if (self.scalar_type() == DType::Double) result = *self.const_data_ptr<double>();
  return !result.isNone();
}

// A test for convergence. A NaN anywhere is the result.
bool largest(std::vector<IValue>& x, IValue& result) {
  if (!is_small(x[0]) || x[0].toTensor().numel() > 256) return false;
  const at::Tensor& self = x[0].toTensor();
  const auto find = [&]<typename T>(const T* values) {
    T best = values[0];
    for (int64_t i = 1; i < self.numel(); ++i) {
      if (values[i] > best || std::isnan(values[i])) best = values[i];
    }
    const at::Tensor found = allocate(TensorType::dense(self.scalar_type(), c10::kCPU, {}));
    *found.mutable_data_ptr<T>() = best;
    result = found;
    return true;
  };
  if (self.scalar_type() == DType::Float) return find(self.const_data_ptr<float>());
  return self.scalar_type() == DType::Double && find(self.const_data_ptr<double>());
}

// The rows of a contiguous tensor that a vector of indices names, if all are in range.
struct Rows {
  const int64_t* indices;
  int64_t count;
  int64_t width;
};

std::optional<Rows> rows_of(const IValue& self, const IValue& index) {
  constexpr int64_t kMaxElements = 1 << 18;
  if (!is_simple(self) || !is_small(index)) return std::nullopt;
  const at::Tensor& table = self.toTensor();
  const at::Tensor& rows = index.toTensor();
  const bool is_real = table.scalar_type() == DType::Float || table.scalar_type() == DType::Double;
  if (!is_real || !table.is_contiguous() || table.dim() == 0 || table.numel() == 0 ||
      rows.dim() != 1 || rows.scalar_type() != DType::Long) {
    return std::nullopt;
  }
  const Rows found{rows.const_data_ptr<int64_t>(), rows.numel(), table.numel() / table.size(0)};
  const auto is_inside = [size = table.size(0)](int64_t row) { return row >= 0 && row < size; };
  const bool fits = found.count * found.width <= kMaxElements && table.numel() <= kMaxElements &&
                    std::all_of(found.indices, found.indices + found.count, is_inside);
  return fits ? std::optional(found) : std::nullopt;
}

template <typename Work>
void for_dtype(const at::Tensor& tensor, Work work) {
  tensor.scalar_type() == DType::Float ? work(0.0F) : work(0.0);
}

bool gather_rows(const IValue& self, const IValue& index, IValue& result) {
  const std::optional<Rows> rows = rows_of(self, index);
  if (!rows) return false;
  const at::Tensor& table = self.toTensor();
  Shape sizes = table.sizes().vec();
  sizes[0] = rows->count;
  const at::Tensor found = allocate(TensorType::dense(table.scalar_type(), c10::kCPU, sizes));
  for_dtype(table, [&]<typename T>(T) {
    const T* from = table.const_data_ptr<T>();
    T* to = found.mutable_data_ptr<T>();
    for (int64_t i = 0; i < rows->count; ++i) {
      std::copy_n(from + rows->indices[i] * rows->width, rows->width, to + i * rows->width);
    }
  });
  result = found;
  return true;
}

bool add_rows(IValue& self, const IValue& index, const IValue& source, IValue& result) {
  const std::optional<Rows> rows = rows_of(self, index);
  if (!rows || !is_simple(source)) return false;
  const at::Tensor& part = source.toTensor();
  const at::Tensor& table = self.toTensor();
  if (!part.is_contiguous() || part.dtype() != table.dtype() || part.dim() != table.dim() ||
      part.size(0) != rows->count || part.sizes().slice(1) != table.sizes().slice(1)) {
    return false;
  }
  const at::Tensor sum = is_sole_owner(table) ? std::move(self).toTensor() : table.clone();
  for_dtype(sum, [&]<typename T>(T) {
    const T* from = part.const_data_ptr<T>();
    T* start = sum.mutable_data_ptr<T>();
    for (int64_t i = 0; i < rows->count; ++i, from += rows->width) {
      T* to = start + rows->indices[i] * rows->width;
#pragma omp simd
      for (int64_t j = 0; j < rows->width; ++j) to[j] += from[j];
    }
  });
  result = sum;
  return true;
}

bool is_int(const IValue& value, int64_t number) {
  return value.isInt() && value.toInt() == number;
}

const IValue* only_index(const IValue& indices) {
  const bool has_one = indices.isTuple() && indices.toTupleRef().elements().size() == 1;
  return has_one ? indices.toTupleRef().elements().begin() : nullptr;
}

bool index(std::vector<IValue>& x, IValue& result) {
  return only_index(x[1]) && gather_rows(x[0], *only_index(x[1]), result);
}

bool index_select(std::vector<IValue>& x, IValue& result) {
  return is_int(x[1], 0) && gather_rows(x[0], x[2], result);
}

bool index_put(std::vector<IValue>& x, IValue& result) {
  const bool adds = x[3].isBool() && x[3].toBool();
  return adds && only_index(x[1]) && add_rows(x[0], *only_index(x[1]), x[2], result);
}

bool index_add(std::vector<IValue>& x, IValue& result) {
  return is_int(x[1], 0) && is_int(x[4], 1) && add_rows(x[0], x[2], x[3], result);
}

}  // namespace

Shortcut find_shortcut(std::string_view name) {
  if (name == "index.Tensor") return index;
  if (name == "index_select") return index_select;
  if (name == "index_put") return index_put;
  if (name == "index_add") return index_add;
  if (name == "select.int") return select;
  if (name == "cat") return cat;
  if (name == "max") return largest;
  return name == "_local_scalar_dense" ? item : nullptr;
}

}  // namespace anf::vm
