// The names in PyTorch's C++ that differ between its releases.
#pragma once

#include <torch/csrc/autograd/function.h>

// From ATen/autocast_mode.h, which includes every operator's header.
namespace at::autocast {
TORCH_API bool is_autocast_enabled(at::DeviceType device_type);
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}  // namespace at::autocast

namespace anf {

// An intrusive_ptr in recent releases, and a shared_ptr before.
using NodePointer = decltype(torch::autograd::Edge::function);

// The eager tape borrows this key, which lies above autograd and which PyTorch itself leaves free.
inline constexpr c10::DispatchKey kTapeKey = c10::DispatchKey::DeferredInit;

inline constexpr std::string_view kReentrantCheckpoint = "CheckpointFunctionBackward";

// Recent releases let a leaf's gradient have another dtype than the leaf.
template <typename Meta>
bool has_own_grad_dtype(const Meta& meta) {
  if constexpr (requires { meta.grad_dtype_; }) {
    return meta.grad_dtype_.has_value() || meta.allow_grad_dtype_mismatch_;
  } else {
    return false;
  }
}

template <typename T, typename... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  } else {
    // deleteNode, which frees a long chain without recursion, is found through the argument.
    return std::shared_ptr<T>(new T(std::forward<Args>(args)...),
                              [](T* node) { deleteNode(node); });
  }
}

}  // namespace anf
