#include "runtime/layout.h"

#include <mutex>

namespace anf::vm {
namespace {

// Null once the table is full. Such values then live in tensors, which is only slower.
const Layout* lasting_layout(const Type& type) {
  constexpr size_t kMaxLayouts = 65'536;
  static std::mutex mutex;
  static auto& table =
      *new std::unordered_map<Type, Layout, Hash>();  // Tapes may be freed at exit.
  const std::scoped_lock lock(mutex);
  if (table.size() >= kMaxLayouts && !table.contains(type)) return nullptr;
  const auto [entry, is_new] = table.try_emplace(type, *type.tensor());
  if (is_new) entry->second.fits_block = true;
  return &entry->second;
}

}  // namespace

Layout::Layout(TensorType type)
    : TensorType(std::move(type)),
      elements(numel()),
      item_bytes(static_cast<int64_t>(c10::elementSize(dtype))),
      is_packed(is_dense()) {
  int64_t extent = 1;
  for (int64_t d = 0; d < rank(); ++d) extent += (sizes[d] - 1) * strides.value()[d];
  bytes = extent * item_bytes;
}

const Layout* Layouts::of(const Type& tensor) {
  const Type type = tensor.not_zero();
  const Layout*& found = known_[type];
  if (found) return found;
  Layout layout(*type.tensor());
  if (uses_blocks_ && layout.device.is_cpu() && layout.bytes <= kMaxBlockBytes &&
      (is_float_or_double(layout.dtype) || layout.dtype == DType::Bool)) {
    found = lasting_layout(type);
  }
  if (!found) found = &own_.emplace_back(std::move(layout));
  return found;
}

}  // namespace anf::vm
