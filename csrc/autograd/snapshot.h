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
  explicit Snapshot(const at::Tensor& tensor);

  bool has_changed() const { return counter_.current_version() != version_; }
  // Undefined for a large tensor, whose copy could cost more than a loop that reads a few rows.
  const at::Tensor& copy() const { return copy_; }
  // Whether a list, at any depth, may hold the tensor's memory.
  bool may_be_in(const c10::IValue& list) const;

 private:
  c10::VariableVersion counter_;
  uint32_t version_;
  const c10::StorageImpl* storage_;  // Only compared.
  at::Tensor copy_;
};

}  // namespace anf
