#include "runtime/layout.h"

#include <c10/core/Contiguity.h>

#include <mutex>
#include <unordered_set>

namespace anf::vm {
namespace {

struct SameLayout {
  size_t operator()(const Layout& layout) const {
    auto hash = static_cast<size_t>(layout.dtype);
    for (const int64_t size : layout.sizes) hash = mix(hash, size);
    return hash;
  }
  bool operator()(const Layout& a, const Layout& b) const {
    return a.dtype == b.dtype && a.sizes == b.sizes && a.strides == b.strides &&
           a.varies == b.varies;
  }
};

}  // namespace

Layout::Layout(const TensorType& type, SymbolValues values)
    : dtype(type.dtype),
      device(type.device),
      elements(1),
      item_bytes(static_cast<int64_t>(c10::elementSize(dtype))),
      varies(!values.empty()) {
  int64_t extent = 1;
  for (int64_t d = 0; d < type.rank(); ++d) {
    elements *= sizes.emplace_back(type.sizes[d].at(values));
    extent += (sizes[d] - 1) * strides.emplace_back(type.strides.value()[d].at(values));
  }
  bytes = elements == 0 ? 0 : extent * item_bytes;
  is_packed =
      extent == elements && c10::_compute_non_overlapping_and_dense<int64_t>(sizes, strides);
}

bool Layout::matches(c10::IntArrayRef other_sizes, c10::IntArrayRef other_strides) const {
  if (other_sizes.size() != sizes.size()) return false;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (other_sizes[d] != sizes[d]) return false;
    if (other_strides[d] != strides[d] && sizes[d] != 1 && elements > 0) return false;
  }
  return true;
}

bool Layout::same_layout(const Layout& other) const {
  return dtype == other.dtype && device == other.device && matches(other.sizes, other.strides);
}

bool Layout::suits_block() const {
  return device.is_cpu() && bytes > 0 && bytes <= kMaxBlockBytes &&
         (is_float_or_double(dtype) || dtype == DType::Bool);
}

std::string Layout::str() const {
  if (symbolic) return Type(*symbolic).str();
  return Type(TensorType{dtype, device, shape_of(sizes), shape_of(strides)}).str();
}

const Layout* lasting_layout(const Layout& layout) {
  constexpr size_t kMaxLayouts = 65'536;
  static std::mutex mutex;
  // Never freed, since residuals may be freed at exit.
  static auto& table = *new std::unordered_set<Layout, SameLayout, SameLayout>();
  const std::scoped_lock lock(mutex);
  if (const auto found = table.find(layout); found != table.end()) return &*found;
  if (table.size() >= kMaxLayouts) return nullptr;
  Layout lasting = layout;
  lasting.fits_block = true;
  return &*table.insert(std::move(lasting)).first;
}

const Layout* Layouts::of(const Type& tensor) {
  const auto [entry, is_new] = known_.try_emplace(tensor.not_zero());
  const Layout*& found = entry->second;
  if (!is_new) return found;
  const TensorType& type = *entry->first.tensor();
  if (!type.is_static()) {
    Layout& layout = own_.emplace_back(TensorType::dense(type.dtype, type.device, {}));
    layout.symbolic = &type;
    layout.number = symbolic_count_++;
    return found = &layout;
  }
  Layout layout(type);
  if (uses_blocks_ && layout.suits_block()) found = lasting_layout(layout);
  if (!found) found = &own_.emplace_back(std::move(layout));
  return found;
}

}  // namespace anf::vm
