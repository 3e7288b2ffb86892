// Run-time values. They are IValues: a zero is an undefined tensor, and closures, envs and lists
// are capsules.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "ir/type.h"

namespace anf::vm {

using c10::IValue;

inline IValue zero() { return at::Tensor(); }
inline bool is_zero(const IValue& value) { return value.isTensor() && !value.toTensor().defined(); }

IValue to_runtime(const Value& constant);
// For None, a zero or a number.
Value to_constant(const IValue& value);
// The elements, moved out if nothing else holds the tuple.
std::vector<IValue> unpack_tuple(IValue tuple);
Type type_of(const at::Tensor& tensor);

// As a new tensor on the CPU has them.
inline bool has_usual_keys(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kUsual({DispatchKey::CPU, DispatchKey::ADInplaceOrView,
                                        DispatchKey::AutogradCPU, DispatchKey::AutocastCPU});
  return tensor.key_set() == kUsual;
}

// Dense memory that means what it holds: no subclass, wrapper, lazy conjugate or missing storage.
bool is_unusual_but_plain(const at::Tensor& tensor);
inline bool is_plain(const at::Tensor& tensor) {
  return has_usual_keys(tensor) || is_unusual_but_plain(tensor);
}

// Whether nothing else can see this tensor's memory, so that it may be overwritten.
bool is_sole_owner(const at::Tensor& tensor);

// A new tensor over the same memory, unknown to autograd.
at::Tensor view_of(const at::Tensor& base, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                   int64_t offset);

// Whether a tensor has these sizes and strides. Unless `exactly`, a dimension of 1 has any stride.
inline bool has_layout(const at::Tensor& tensor, const TensorType& type, bool exactly = false) {
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  const Shape& wanted = type.strides.value();
  if (sizes.size() != type.sizes.size()) return false;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != type.sizes[d]) return false;
    if (strides[d] != wanted[d] && (exactly || sizes[d] != 1)) return false;
  }
  return true;
}

// A list, or the base of whatever else holds values. A chain of these may be as long as a loop was,
// so freeing one frees the rest in a loop, rather than by recursion.
struct Holder : torch::CustomClassHolder {
  ~Holder() override;

  std::vector<IValue> values;
};

// Borrowed from a capsule, without touching its count of references.
inline Holder& holder(const IValue& value) {
  auto* target = static_cast<c10::intrusive_ptr_target*>(
      const_cast<void*>(value.internalToPointer()));  // NOLINT(*-const-cast)
  return *static_cast<Holder*>(target);
}

struct Closure : Holder {
  int code = 0;
};

struct Env : Holder {
  std::vector<int64_t> keys;  // One for each value.
};

// The capsule that a value holds, or null if it holds none of that sort.
template <typename T>
const T* capsule(const IValue& value) {
  return value.isCapsule() ? dynamic_cast<const T*>(&holder(value)) : nullptr;
}

}  // namespace anf::vm
