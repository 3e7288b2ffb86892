#include "vm/pool.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/flat_hash_map.h>

namespace anf::vm {
namespace {

struct Pool {
  // By the count of bytes, plus one for doubles.
  ska::flat_hash_map<size_t, std::vector<at::Tensor>> spare;
  size_t bytes = 0;

  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();
};

thread_local bool has_ended = false;  // A tape may outlive its thread's pool.
thread_local Pool pool;

Pool::~Pool() { has_ended = true; }

constexpr size_t kOverhead = 400;  // Of a tensor and its storage.

bool is_like_new(const c10::TensorImpl& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kFresh({DispatchKey::CPU, DispatchKey::ADInplaceOrView,
                                        DispatchKey::AutogradCPU, DispatchKey::AutocastCPU});
  if (tensor.key_set() != kFresh || tensor.autograd_meta() || !tensor.has_storage()) return false;
  const c10::Storage& storage = tensor.unsafe_storage();
  return tensor.allow_tensor_metadata_change() && tensor.storage_offset() == 0 &&
         storage.use_count() == 1 && storage.resizable() &&
         storage.allocator() == c10::GetCPUAllocator() &&
         storage.nbytes() == tensor.numel() * tensor.itemsize();
}

}  // namespace

at::Tensor allocate(const TensorType& type) {
  const Shape& strides = type.strides.value();
  if (!type.device.is_cpu()) {
    return at::empty_strided(type.sizes, strides, at::device(type.device).dtype(type.dtype));
  }
  const bool is_double = type.dtype == DType::Double;
  if ((is_double || type.dtype == DType::Float) && !c10::InferenceMode::is_enabled()) {
    size_t extent = 1;
    for (size_t d = 0; d < strides.size(); ++d) extent += (type.sizes[d] - 1) * strides[d];
    const size_t bytes = extent * (is_double ? sizeof(double) : sizeof(float));
    Pool& own = pool;
    const auto found = own.spare.find(bytes + is_double);
    if (found != own.spare.end() && !found->second.empty()) {
      at::Tensor tensor = std::move(found->second.back());
      found->second.pop_back();
      own.bytes -= bytes + kOverhead;
      if (!has_layout(tensor, type, true)) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(type.sizes),
                                                            c10::IntArrayRef(strides));
      }
      return tensor;
    }
  }
  return at::detail::empty_strided_cpu(type.sizes, strides, type.dtype);
}

void recycle(IValue& value) {
  if (value.isTensor() && value.toTensor().use_count() == 1 && !has_ended) {
    const c10::TensorImpl& tensor = *value.toTensor().unsafeGetTensorImpl();
    const bool is_double = tensor.dtype() == DType::Double;
    if ((is_double || tensor.dtype() == DType::Float) && is_like_new(tensor)) {
      const size_t bytes = tensor.unsafe_storage().nbytes();
      if (bytes > 0 && bytes <= kPoolBytes / 8) {
        Pool& own = pool;
        // Sizes that have gone out of use would otherwise keep their place for ever.
        constexpr size_t kMaxSizes = 64;
        if (own.bytes + bytes > kPoolBytes || own.spare.size() > kMaxSizes) {
          own.spare.clear();
          own.bytes = 0;
        }
        own.bytes += bytes + kOverhead;
        own.spare[bytes + is_double].push_back(std::move(value).toTensor());
      }
    }
  }
  value = IValue();
}

}  // namespace anf::vm
