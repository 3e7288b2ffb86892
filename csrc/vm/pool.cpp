#include "vm/pool.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/flat_hash_map.h>

namespace anf::vm {
namespace {

struct Pool {
  const c10::Allocator* allocator = c10::GetCPUAllocator();
  // By the count of bytes and the dtype.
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

// What tells a pooled dtype apart, below the bits of a count of bytes. 0 for any other.
size_t code_of(DType dtype) {
  return dtype == DType::Float ? 1 : dtype == DType::Double ? 2 : dtype == DType::Bool ? 3 : 0;
}

bool is_like_new(const c10::TensorImpl& tensor) {
  if (tensor.autograd_meta()) return false;
  const c10::Storage& storage = tensor.unsafe_storage();
  return tensor.allow_tensor_metadata_change() && tensor.storage_offset() == 0 &&
         storage.use_count() == 1 && storage.resizable() && storage.allocator() == pool.allocator &&
         storage.nbytes() == tensor.numel() * tensor.itemsize();
}

}  // namespace

at::Tensor allocate(const TensorType& type) {
  const Shape& strides = type.strides.value();
  if (!type.device.is_cpu()) {
    return at::empty_strided(type.sizes, strides, at::device(type.device).dtype(type.dtype));
  }
  if (const size_t code = code_of(type.dtype); code != 0 && !c10::InferenceMode::is_enabled()) {
    size_t extent = 1;
    for (size_t d = 0; d < strides.size(); ++d) extent += (type.sizes[d] - 1) * strides[d];
    const size_t bytes = extent * c10::elementSize(type.dtype);
    Pool& own = pool;
    const auto found = own.spare.find(4 * bytes + code);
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
    const size_t code =
        has_usual_keys(value.toTensor()) ? code_of(value.toTensor().scalar_type()) : 0;
    if (code != 0 && is_like_new(tensor)) {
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
        own.spare[4 * bytes + code].push_back(std::move(value).toTensor());
      }
    }
  }
  value = IValue();
}

}  // namespace anf::vm
