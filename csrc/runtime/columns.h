// A list of records, kept as one stacked buffer for each of their entries. Machine code writes and
// reads lists in this form. To the rest of the VM it is a list like any other, whose entries are
// made when they are first asked for.
#pragma once

#include <mutex>

#include "runtime/native_loop.h"
#include "runtime/register.h"

namespace anf::vm {

struct Columns;

struct Column {
  Kind kind = Kind::Zero;
  // Its first dimension is the record's number. A number takes 8 bytes, and a branch's list is the
  // number of the case that it is. An inner loop's list is its first record and its count of them.
  at::Tensor rows;
  at::Tensor present;  // A Bool for each record, if any may be absent.
  std::vector<std::vector<Column>> cases;
  // Numbers and presences are always on the host. A loop on a device keeps its own copies too.
  at::Tensor device_numbers, device_present;
  std::shared_ptr<Columns> inner;  // Of all the inner loops' lists, which are stretches of it.
};

struct Columns {
  // With no records, and room for `capacity`.
  Columns(const std::vector<NativeLoop::Field>& fields, SymbolValues symbols, int64_t capacity);
  // The slices of a tensor, in its own memory. One on the CPU must be contiguous.
  explicit Columns(at::Tensor whole);

  int64_t size() const { return records * std::ssize(columns); }
  void reserve(int64_t wanted);
  // Says whether the entries were records of the right types.
  bool append(std::span<const Register> entries);
  // Whether code that expects these fields can read it as it is.
  bool has(const std::vector<NativeLoop::Field>& fields, SymbolValues symbols) const;
  void list_entries(Holder::Values& entries) const;

  std::vector<Column> columns;
  int64_t records = 0, capacity = 0;
  mutable std::once_flag listed;
};

// A number as machine code holds it, if it is of this kind.
std::optional<int64_t> word_of(const Register& number, Kind kind);
Register number_in(int64_t word, Kind kind);

Register as_list(std::shared_ptr<const Columns> columns);

}  // namespace anf::vm
