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

}  // namespace

Shortcut find_shortcut(std::string_view name) {
  if (name == "select.int") return select;
  if (name == "cat") return cat;
  if (name == "max") return largest;
  return name == "_local_scalar_dense" ? item : nullptr;
}

}  // namespace anf::vm
