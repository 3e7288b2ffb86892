// One call of an operator through PyTorch's dispatcher.
#pragma once

#include <span>

#include "ir/primitive.h"
#include "runtime/values.h"

namespace anf::vm {

class Loan;

class AtenCall {
 public:
  // `constants` has an entry for each argument. Those that are known are converted once, here.
  AtenCall(const Primitive& primitive, std::span<const Value* const> constants);
  // Exactly this operator, with no constants, for use above autograd.
  explicit AtenCall(const Primitive& primitive);
  AtenCall(AtenCall&&) noexcept;
  ~AtenCall();

  const IValue& constant(size_t argument) const { return constants_[argument]; }

  // The stack holds every argument, with constant() for those that were known. Lists go in and
  // come out as tuples.
  IValue operator()(std::vector<IValue>& stack) const;

  // For an operator with an in-place twin: writes to the first argument, whoever else holds it.
  // `loan` is that memory's, or null.
  void write(std::vector<IValue>& stack, Loan* loan) const;

 private:
  struct Operator;

  std::unique_ptr<const Operator> operator_;
  std::vector<IValue> constants_;
  std::vector<size_t> variables_;
};

}  // namespace anf::vm
