// Values on their way into and out of the VM. They are IValues: a zero is an undefined tensor, and
// closures, envs and lists are capsules.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "ir/type.h"

namespace anf::vm {

using c10::IValue;

inline IValue zero() { return at::Tensor(); }
inline bool is_zero(const IValue& value) { return value.isTensor() && !value.toTensor().defined(); }

IValue to_runtime(const Value& constant, SymbolValues values = {});
// For None, a zero or a number.
Value to_constant(const IValue& value);
// The elements, moved out if nothing else holds the tuple.
std::vector<IValue> unpack_tuple(IValue tuple);
std::vector<IValue> unpack_list(const IValue& list);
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

inline c10::DimVector without(c10::IntArrayRef values, int64_t dim) {
  c10::DimVector rest(values);
  rest.erase(rest.begin() + dim);
  return rest;
}

// As select, for a dimension and an index that are in range and not negative.
inline at::Tensor slice_of(const at::Tensor& base, int64_t dim, int64_t index) {
  return view_of(base, without(base.sizes(), dim), without(base.strides(), dim),
                 index * base.stride(dim));
}

}  // namespace anf::vm
