#include "autograd/snapshot.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <cstring>
#include <unordered_set>

#include "runtime/sums.h"

namespace anf {
namespace {

constexpr int64_t kLargestSnapshot = 256 << 10;  // In bytes.

const c10::StorageImpl* storage_behind(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

}  // namespace

Snapshot::Snapshot(const at::Tensor& tensor, bool is_copy_cheap)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      version_(counter_.current_version()),
      storage_(storage_behind(tensor)) {
  if (!is_copy_cheap && tensor.numel() * tensor.element_size() > kLargestSnapshot) return;
  const at::AutoDispatchBelowADInplaceOrView unseen;
  copy_ = vm::clone_of(tensor);
  if (tensor.is_cpu() && vm::is_plain(tensor) && vm::is_plain(copy_) && tensor.numel() > 0 &&
      tensor.is_non_overlapping_and_dense()) {
    memory_ = tensor.storage();
    offset_ = tensor.storage_offset() * tensor.element_size();
  }
}

bool Snapshot::has_changed() const {
  if (counter_.current_version() != version_) return true;
  return memory_ && (memory_.nbytes() < offset_ + copy_.nbytes() ||
                     std::memcmp(static_cast<const std::byte*>(memory_.data()) + offset_,
                                 copy_.const_data_ptr(), copy_.nbytes()) != 0);
}

bool Snapshot::may_be_in(const c10::IValue& list) const {
  if (!list.isCapsule()) return false;
  const vm::Register whole(list);
  std::vector<const vm::Register*> todo = {&whole};
  std::unordered_set<const vm::Holder*> seen;
  while (!todo.empty()) {
    const vm::Register& entry = *todo.back();
    todo.pop_back();
    if (entry.holder()) {
      if (!seen.insert(entry.holder()).second) continue;
      for (const vm::Register& inner : vm::entries_of(entry)) todo.push_back(&inner);
    } else if (entry.tag() > vm::Register::Tag::Block) {
      if (!entry.is_tensor() || storage_behind(entry.value().toTensor()) == storage_) return true;
    }
  }
  return false;
}

}  // namespace anf
