// A saved tensor that the user may write to before backward, since eager would not have saved it.
//
// The arguments of a branch or loop are such tensors. They are saved for a replay
// (pipeline/controls.h), and residuals may hold them in the place of values made from them. If one
// has changed by the time that backward runs, the residuals are made again from its copy.
#pragma once

#include "runtime/values.h"

namespace anf {

class Snapshot {
 public:
  // `is_copy_cheap` says that it is no larger than a tensor that the branch or loop computes.
  Snapshot(const at::Tensor& tensor, bool is_copy_cheap);

  bool has_changed() const;
  // Undefined for a large tensor whose copy could cost more than a loop that reads its rows.
  const at::Tensor& copy() const { return copy_; }
  // Whether a list, at any depth, may hold the tensor's memory.
  bool may_be_in(const c10::IValue& list) const;

 private:
  c10::VariableVersion counter_;
  uint32_t version_;
  const c10::StorageImpl* storage_;  // Only compared.
  at::Tensor copy_;
  // The original memory, where it can be compared with the copy's. A write through `.data` or NumPy
  // changes no version.
  c10::Storage memory_;
  size_t offset_ = 0;  // In bytes.
};

}  // namespace anf
