// Run-time values. They are IValues: a zero is an undefined tensor, and closures and envs are
// capsules.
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

// Dense memory that means what it holds: no subclass, wrapper, lazy conjugate or missing storage.
bool is_plain(const at::Tensor& tensor);

// Whether nothing else can see this tensor's memory, so that it may be overwritten.
bool is_sole_owner(const at::Tensor& tensor);

// A new tensor over the same memory, unknown to autograd.
at::Tensor view_of(const at::Tensor& base, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                   int64_t offset);

// Holds other values. A chain of these may be as long as a loop was, so freeing one frees the
// rest in a loop, rather than by recursion.
struct Holder : torch::CustomClassHolder {
  ~Holder() override;

  std::vector<IValue> values;
};

struct Closure : Holder {
  int code = 0;
};

struct Env : Holder {
  std::vector<int64_t> keys;  // One for each value.
};

// The capsule that a value holds, or null if it holds none of that sort.
template <typename T>
const T* capsule(const IValue& value) {
  return value.isCapsule() ? dynamic_cast<const T*>(value.toCapsule().get()) : nullptr;
}

}  // namespace anf::vm
