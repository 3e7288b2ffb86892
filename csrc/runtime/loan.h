// An argument's memory, lent to the VM for one run so that writing a part costs only that part.
//
// The VM gets a stand-in, which has the argument's memory under a storage of its own. Counting
// references then tells whether the program still needs the old contents, as it does for any other
// tensor. No kernel takes a stand-in's memory over, since its storage can't be resized. Only an
// update writes there, and first has the loan keep what it replaces: a run that leaves early must
// have written nothing.
#pragma once

#include <span>

#include "ops/updates.h"
#include "runtime/values.h"

namespace anf::vm {

class Loan {
 public:
  // The argument must be dense.
  explicit Loan(at::Tensor argument) : argument_(std::move(argument)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() = default;

  // To be called once. It is a copy, if the argument's memory doesn't mean what it holds.
  at::Tensor stand_in();

  // The loan whose memory this tensor has, if nothing else in the run can see that memory.
  static Loan* held_by(const at::Tensor& tensor);

  // These come before a write to a view of the stand-in: to all of it, or to the elements that an
  // operator chooses by the operands after its first.
  void keep(const at::Tensor& view);
  void keep(const at::Tensor& view, Indexing indexing, std::span<const IValue> operands);

  bool is_shown_by(const at::Tensor& tensor) const;
  // The same elements as a view of the stand-in has, under the argument's own storage.
  at::Tensor in_argument(const at::Tensor& view) const;

  // Whatever still holds the stand-in's memory gets a copy of it. Every loan must be ended.
  void end();
  // Ends it, and puts back what has been overwritten.
  void undo();

 private:
  struct Entry {
    at::Tensor place;  // A view of the argument.
    at::Tensor old;
    Indexing indexing = Indexing::None;
    int64_t dim = 0;
    std::vector<std::optional<at::Tensor>> indices;
  };

  bool needs_entry(const at::Tensor& view);
  void add(Entry entry);
  void keep_everything();

  at::Tensor argument_;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;  // Of the stand-in.
  std::vector<Entry> log_;
  size_t logged_bytes_ = 0;
  bool has_everything_ = false;
};

}  // namespace anf::vm
