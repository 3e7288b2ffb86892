// Runs write_at and add_at, which ops/updates.h describes.
#pragma once

#include "runtime/aten_call.h"
#include "runtime/register.h"

namespace anf::vm {

// What is known of one such call before it runs.
class Update {
 public:
  // `how` is the call's constant operand of that name.
  Update(Op op, const Value& how);

  // The operands are moved from. The first is overwritten, if nothing else holds it.
  Register operator()(std::span<Register> operands) const;

 private:
  enum class Change : uint8_t { Replace, Copy, Fill, Add, Index };

  bool run_raw(const Register& whole, std::span<const Register> values,
               std::span<const Register> steps) const;
  void run_in_place(const at::Tensor& part, std::span<Register> values, Loan* loan) const;
  at::Tensor run_on_copy(const at::Tensor& whole, std::span<Register> values,
                         std::span<const Register> steps) const;

  bool is_sum_;
  Change change_;
  size_t first_value_;
  size_t value_count_ = 1;
  std::optional<AtenCall> call_;  // Of an operator that takes indices.
};

}  // namespace anf::vm
