#include "runtime/columns.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/cpu/walk.h"
#include "runtime/list_budget.h"

namespace anf::vm {
namespace {

using Field = NativeLoop::Field;

std::byte* row_at(const at::Tensor& rows, int64_t record) {
  // NOLINTNEXTLINE(*-const-cast): only a list that is still being built is written.
  auto* start = static_cast<std::byte*>(const_cast<void*>(rows.const_data_ptr()));
  return start + record * rows.stride(0) * rows.element_size();
}

Column make_column(const Field& field, SymbolValues symbols, int64_t capacity) {
  Column column{field.type.kind()};
  if (column.kind == Kind::Zero) return column;
  const TensorType* type = field.type.tensor();
  Ints sizes = type ? evaluate(type->sizes, symbols) : Ints();
  if (!field.inner.empty()) {
    sizes = {2};
    column.inner = std::make_shared<Columns>(field.inner, symbols, capacity);
  }
  sizes.insert(sizes.begin(), capacity);
  column.rows = allocate(type ? type->dtype : DType::Long, sizes);
  ListBudget::charge_current(static_cast<int64_t>(column.rows.nbytes()));
  if (field.type.maybe_zero()) column.present = allocate(DType::Bool, {capacity});
  for (const std::vector<Field>& fields : field.cases) {
    std::vector<Column>& inner = column.cases.emplace_back();
    for (const Field& next : fields) inner.push_back(make_column(next, symbols, capacity));
  }
  return column;
}

void grow(Column& column, int64_t records, int64_t capacity) {
  for (at::Tensor* old : {&column.rows, &column.present}) {
    if (!old->defined()) continue;
    Ints sizes = old->sizes().vec();
    sizes[0] = capacity;
    at::Tensor larger = allocate(old->scalar_type(), sizes);
    ListBudget::charge_current(static_cast<int64_t>(larger.nbytes() - old->nbytes()));
    if (old->numel() > 0)
      std::memcpy(row_at(larger, 0), row_at(*old, 0), row_at(*old, records) - row_at(*old, 0));
    *old = std::move(larger);
  }
  for (std::vector<Column>& inner : column.cases) {
    for (Column& next : inner) grow(next, records, capacity);
  }
}

bool write_record(const std::vector<Column>& columns, int64_t record,
                  std::span<const Register> entries);

bool write_tensor(const at::Tensor& rows, int64_t record, const Register& entry) {
  const std::optional<Elements> from = entry.elements();
  if (!from || from->dtype != rows.scalar_type() || from->sizes != rows.sizes().slice(1))
    return false;
  if (rows.numel() == 0) return true;
  kernels::cpu::Walk(from->sizes, rows.strides().slice(1), from->strides)
      .copy(row_at(rows, record), from->data, rows.element_size());
  return true;
}

bool write_entry(const Column& column, int64_t record, const Register& entry) {
  if (column.kind == Kind::Zero) return true;
  std::byte* const row = row_at(column.rows, record);
  if (column.present.defined()) *row_at(column.present, record) = std::byte{!entry.is_zero()};
  if (column.kind == Kind::Tensor) {
    return entry.is_zero() ? column.present.defined() : write_tensor(column.rows, record, entry);
  }
  if (column.inner) {
    const int64_t first = column.inner->records;
    const bool fits = length_of(entry) % std::ssize(column.inner->columns) == 0 &&
                      column.inner->append(entries_of(entry));
    const std::array stretch = {first, column.inner->records - first};
    std::memcpy(row, stretch.data(), sizeof stretch);
    return fits;
  }
  if (column.kind == Kind::List) {
    // A list doesn't say which case it is. Its reader knows, so every case that it fits gets it.
    bool fits = false;
    for (int64_t i = 0; i < std::ssize(column.cases); ++i) {
      if (!write_record(column.cases[i], record, entries_of(entry))) continue;
      fits = true;
      if (column.cases[i].size() == entries_of(entry).size()) std::memcpy(row, &i, sizeof i);
    }
    return fits || column.cases.empty();
  }
  const std::optional<int64_t> word = word_of(entry, column.kind);
  if (word) std::memcpy(row, &*word, sizeof *word);
  return word.has_value();
}

// A list reads as zeros past its end.
bool write_record(const std::vector<Column>& columns, int64_t record,
                  std::span<const Register> entries) {
  for (size_t i = 0; i < columns.size(); ++i) {
    if (!write_entry(columns[i], record, i < entries.size() ? entries[i] : Register::zero()))
      return false;
  }
  return true;
}

bool fit(const std::vector<Column>& columns, const std::vector<Field>& fields,
         SymbolValues symbols) {
  const auto fits = [&](const Column& column, const Field& field) {
    if (field.type.is(Kind::Zero)) return true;
    if (column.kind != field.type.kind() || (column.present.defined() && field.present < 0))
      return false;
    if (const TensorType* type = field.type.tensor()) {
      return column.rows.scalar_type() == type->dtype && column.rows.device() == type->device &&
             column.rows.sizes().slice(1) == c10::IntArrayRef(evaluate(type->sizes, symbols));
    }
    if (!field.inner.empty())
      return column.inner && fit(column.inner->columns, field.inner, symbols);
    if (column.inner) return false;
    const auto case_fits = [&](const auto& inner, const auto& wanted) {
      return wanted.empty() || fit(inner, wanted, symbols);
    };
    return field.cases.empty() || std::ranges::equal(column.cases, field.cases, case_fits);
  };
  return std::ranges::equal(columns, fields, fits);
}

Register entry_at(const Column& column, int64_t record) {
  const bool is_absent =
      column.present.defined() && *row_at(column.present, record) == std::byte{0};
  if (column.kind == Kind::Zero || is_absent) return Register::zero();
  if (column.kind == Kind::Tensor) return Register(slice_of(column.rows, 0, record));
  int64_t word = 0;
  std::memcpy(&word, row_at(column.rows, record), sizeof word);
  if (column.kind != Kind::List) return number_in(word, column.kind);
  auto list = c10::make_intrusive<Holder>();
  if (column.inner) {
    int64_t count = 0;
    std::memcpy(&count, row_at(column.rows, record) + sizeof word, sizeof count);
    for (int64_t i = word; i < word + count; ++i) {
      for (const Column& inner : column.inner->columns) list->values.push_back(entry_at(inner, i));
    }
  } else {
    for (const Column& inner : column.cases.at(word))
      list->values.push_back(entry_at(inner, record));
  }
  return Register(std::move(list));
}

}  // namespace

Columns::Columns(const std::vector<Field>& fields, SymbolValues symbols, int64_t capacity)
    : capacity(capacity) {
  for (const Field& field : fields) columns.push_back(make_column(field, symbols, capacity));
}

Columns::Columns(at::Tensor whole) : records(whole.size(0)), capacity(records) {
  columns.push_back({Kind::Tensor, std::move(whole)});
}

void Columns::reserve(int64_t wanted) {
  if (wanted <= capacity) return;
  capacity = wanted;
  for (Column& column : columns) grow(column, records, capacity);
}

bool Columns::append(std::span<const Register> entries) {
  reserve(records + (std::ssize(entries) + std::ssize(columns) - 1) / std::ssize(columns));
  for (size_t first = 0; first < entries.size(); first += columns.size()) {
    if (!write_record(columns, records++, entries.subspan(first))) return false;
  }
  return true;
}

bool Columns::has(const std::vector<Field>& fields, SymbolValues symbols) const {
  return records > 0 && fit(columns, fields, symbols);
}

void Columns::list_entries(Holder::Values& entries) const {
  entries.reserve(size());
  for (int64_t record = 0; record < records; ++record) {
    for (const Column& column : columns) entries.push_back(entry_at(column, record));
  }
}

Register as_list(std::shared_ptr<const Columns> columns) {
  auto list = c10::make_intrusive<Holder>();
  list->columns = std::move(columns);
  return Register(std::move(list));
}

void Holder::list_columns() {
  std::call_once(columns->listed, [&] { columns->list_entries(values); });
}

int64_t length_of(const Register& list) {
  const Holder* holder = list.holder();
  return holder && holder->columns ? holder->columns->size() : std::ssize(entries_of(list));
}

std::optional<int64_t> word_of(const Register& number, Kind kind) {
  if (kind == Kind::Float) {
    return number.is(Register::Tag::Double)
               ? std::optional(std::bit_cast<int64_t>(number.to_double()))
               : std::nullopt;
  }
  const bool fits = number.is(kind == Kind::Bool ? Register::Tag::Bool : Register::Tag::Int);
  return fits ? std::optional(number.to_int()) : std::nullopt;
}

Register number_in(int64_t word, Kind kind) {
  if (kind == Kind::Bool)
    return Register::boolean((word & 0xff) != 0);  // Only its byte is written.
  return kind == Kind::Int ? Register::integer(word) : Register::real(std::bit_cast<double>(word));
}

}  // namespace anf::vm
