#include "runtime/loan.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <ranges>

#include "runtime/shortcuts.h"
#include "runtime/sums.h"

namespace anf::vm {
namespace {

constexpr size_t kEntryBytes = 512;  // About what an entry's tensors take, besides their elements.

// Its address marks a stand-in's storage, whose context is the loan.
void leave_to_lender(void*) {}

using Subscripts = c10::List<std::optional<at::Tensor>>;

at::Tensor subscript(const at::Tensor& view, c10::ArrayRef<std::optional<at::Tensor>> indices) {
  const IValue rows = indices.size() == 1 ? gather_rows(view, indices[0]) : IValue();
  return rows.isTensor() ? rows.toTensor() : view.index(Subscripts(indices));
}

}  // namespace

at::Tensor Loan::stand_in() {
  if (!is_plain(argument_) || argument_.numel() == 0) {
    const at::AutoDispatchBelowADInplaceOrView unseen;
    return argument_.clone();
  }
  TORCH_CHECK(argument_.storage().data() != nullptr, "a tensor's memory has been freed");
  c10::Storage storage(
      c10::Storage::use_byte_size_t(), argument_.nbytes(),
      c10::DataPtr(argument_.mutable_data_ptr(), this, leave_to_lender, argument_.device()));
  storage_ = storage.getWeakStorageImpl();
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage),
                                                         argument_.key_set(), argument_.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(argument_.sizes(), argument_.strides());
  return tensor;
}

Loan* Loan::held_by(const at::Tensor& tensor) {
  if (tensor.use_count() != 1 || !is_plain(tensor)) return nullptr;
  const c10::DataPtr& memory = tensor.storage().data_ptr();
  const bool is_held = memory.get_deleter() == leave_to_lender &&
                       tensor.storage().use_count() == 1 && tensor.is_non_overlapping_and_dense();
  return is_held ? static_cast<Loan*>(memory.get_context()) : nullptr;
}

bool Loan::is_shown_by(const at::Tensor& tensor) const {
  return storage_ && tensor.defined() && is_plain(tensor) && tensor.dtype() == argument_.dtype() &&
         tensor.storage().unsafeGetStorageImpl() == storage_->_unsafe_get_target();
}

at::Tensor Loan::in_argument(const at::Tensor& view) const {
  return view_of(argument_, view.sizes(), view.strides(), view.storage_offset());
}

// The log never grows much past the argument, however long a loop goes on writing.
bool Loan::needs_entry(const at::Tensor& view) {
  if (!has_everything_ &&
      (!is_shown_by(view) || logged_bytes_ + kEntryBytes > argument_.nbytes())) {
    keep_everything();
  }
  return !has_everything_;
}

void Loan::add(Entry entry) {
  logged_bytes_ += kEntryBytes + entry.old.nbytes();
  log_.push_back(std::move(entry));
}

void Loan::keep_everything() {
  add({argument_, argument_.clone()});
  has_everything_ = true;
}

void Loan::keep(const at::Tensor& view) {
  if (needs_entry(view)) add({in_argument(view), clone_of(view)});
}

void Loan::keep(const at::Tensor& view, Indexing indexing, std::span<const IValue> operands) {
  if (!needs_entry(view)) return;
  Entry entry{in_argument(view), {}, indexing};
  // The indices are copied, since the program may go on to overwrite them.
  const auto add_index = [&](const IValue& index) {
    const bool is_given = index.isTensor() && index.toTensor().defined();
    entry.indices.push_back(is_given ? std::optional(clone_of(index.toTensor())) : std::nullopt);
  };
  try {
    if (indexing == Indexing::Subscripts) {
      for (const IValue& index : operands[0].toListRef()) add_index(index);
    } else if (indexing == Indexing::Flat) {
      add_index(operands[0]);
    } else {
      entry.dim = c10::maybe_wrap_dim(operands[0].toInt(), view.dim());
      if (indexing == Indexing::Slices) entry.indices.resize(entry.dim);
      add_index(operands[1]);
    }
    entry.old = indexing == Indexing::Flat       ? view.take(entry.indices[0].value())
                : indexing == Indexing::Elements ? view.gather(entry.dim, entry.indices[0].value())
                                                 : subscript(view, entry.indices);
  } catch (const c10::Error&) {
    // The write will most likely fail too, and should do so in its own words.
    return keep_everything();
  }
  add(std::move(entry));
}

void Loan::end() {
  const c10::intrusive_ptr<c10::StorageImpl> held = storage_ ? storage_->lock() : nullptr;
  storage_.reset();
  if (!held) return;
  const at::AutoDispatchBelowADInplaceOrView unseen;
  const at::Tensor copy = argument_.clone();
  c10::StorageImpl* memory = copy.storage().unsafeGetStorageImpl();
  held->set_data_ptr_noswap(memory->set_data_ptr({}));
  held->set_allocator(memory->allocator());
  held->set_resizable(true);
}

void Loan::undo() {
  end();
  const at::AutoDispatchBelowADInplaceOrView unseen;
  for (const Entry& entry : std::views::reverse(log_)) {
    if (entry.indexing == Indexing::None) {
      entry.place.copy_(entry.old);
    } else if (entry.indexing == Indexing::Flat) {
      entry.place.put_(entry.indices[0].value(), entry.old);
    } else if (entry.indexing == Indexing::Elements) {
      entry.place.scatter_(entry.dim, entry.indices[0].value(), entry.old);
    } else {
      entry.place.index_put_(Subscripts(entry.indices), entry.old);
    }
  }
  log_.clear();
}

}  // namespace anf::vm
