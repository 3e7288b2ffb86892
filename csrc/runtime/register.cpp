#include "runtime/register.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/walk.h"

namespace anf::vm {
namespace {

using TupleValue = c10::ivalue::Tuple;

std::byte* start_of(const at::Tensor& tensor) {
  // NOLINTNEXTLINE(*-const-cast): it is written only after prepare_to_write.
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
}

// A tensor with all of a block's bytes, so that any view of the block is one of it too.
at::Tensor copy_of(Block& block, const Layout& layout) {
  const int64_t count = block.bytes / layout.item_bytes;
  const at::Tensor copy =
      layout.bytes == block.bytes ? allocate(layout) : allocate(layout.dtype, {count});
  std::memcpy(copy.mutable_data_ptr(), block.data(), block.bytes);
  return copy;
}

at::Tensor view_at(const at::Tensor& base, const Layout& layout, int64_t bytes) {
  return view_of(base, layout.sizes, layout.strides,
                 layout.elements == 0 ? 0 : bytes / layout.item_bytes);
}

at::Tensor copy_through_aten(at::Tensor from, const Layout& layout) {
  const at::Tensor copy = allocate(layout);
  at::Tensor to = copy;
  for (int64_t d = 0; d < layout.rank(); ++d) {
    if (to.stride(d) != 0 || layout.elements == 0)
      continue;  // A broadcast dimension is stored once.
    to = to.narrow(d, 0, 1);
    from = from.narrow(d, 0, 1);
  }
  to.copy_(from);
  return copy;
}

}  // namespace

// The tensor of a Tensor or a TensorView, without touching its count of references.
class Register::Borrowed {
 public:
  explicit Borrowed(const Register& reg)
      : tensor_(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(
            static_cast<c10::TensorImpl*>(reg.payload_.target))) {}
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() { tensor_.unsafeReleaseTensorImpl(); }

  const at::Tensor& operator*() const { return tensor_; }
  const at::Tensor* operator->() const { return &tensor_; }

 private:
  at::Tensor tensor_;
};

Register::Register(at::Tensor tensor) : tag_(tensor.defined() ? Tag::Tensor : Tag::Zero) {
  if (tensor.defined()) payload_.target = tensor.unsafeReleaseTensorImpl();
}

Register::Register(c10::intrusive_ptr<Holder> holder)
    : Register(Tag::Holder, {.target = holder.release()}) {}

Register::Register(IValue value) {
  if (value.isTensor()) {
    *this = Register(std::move(value).toTensor());
  } else if (value.isInt()) {
    *this = integer(value.toInt());
  } else if (value.isBool()) {
    *this = boolean(value.toBool());
  } else if (value.isDouble()) {
    *this = real(value.toDouble());
  } else if (value.isCapsule()) {
    *this = {Tag::Holder, {.target = std::move(value).toCapsule().release()}};
  } else if (value.isTuple()) {
    *this = {Tag::Tuple, {.target = std::move(value).toTuple().release()}};
  } else if (!value.isNone()) {
    *this = {Tag::Boxed, {.target = TupleValue::create(std::move(value)).release()}};
  }
}

Register Register::empty_tensor(const Layout& layout) {
  at::Tensor tensor = allocate(layout);
  std::byte* data = start_of(tensor);
  return {Tag::Tensor, {.target = tensor.unsafeReleaseTensorImpl()}, &layout, data};
}

void Register::release(Tag tag, Payload payload) noexcept {
  tag == Tag::Block ? payload.block->release() : c10::raw::intrusive_ptr::decref(payload.target);
}

void Register::become_tensor() { *this = Register(std::move(*this).value()); }

template <typename T, typename... Null>
c10::intrusive_ptr<T, Null...> Register::take() {
  forget();
  return c10::intrusive_ptr<T, Null...>::reclaim(static_cast<T*>(payload_.target));
}

IValue Register::value() && {
  switch (tag_) {
    case Tag::None:
      return {};
    case Tag::Zero:
      return vm::zero();
    case Tag::Bool:
      return payload_.integer != 0;
    case Tag::Int:
      return payload_.integer;
    case Tag::Double:
      return payload_.real;
    case Tag::Borrowed:
      return payload_.lender->value();
    case Tag::Block: {
      Block& block = *payload_.block;
      at::Tensor copy = copy_of(block, *layout_);
      if (layout_->bytes == block.bytes) return copy;
      return view_at(copy, *layout_, data_ - block.data());
    }
    case Tag::TensorView: {
      const Borrowed base(*this);
      return view_at(*base, *layout_, data_ - start_of(*base));
    }
    case Tag::Tensor:
      return at::Tensor(take<c10::TensorImpl, c10::UndefinedTensorImpl>());
    case Tag::Holder:
      return IValue::make_capsule(take<Holder>());
    case Tag::Tuple:
      return take<TupleValue>();
    case Tag::Boxed:
      break;
  }
  return static_cast<TupleValue*>(payload_.target)->elements()[0];
}

Register Register::tuple(std::span<Register> regs) {
  std::vector<IValue> values;
  values.reserve(regs.size());
  std::vector<std::pair<const Block*, size_t>> shared;  // With the first value made from each.
  for (Register& reg : regs) {
    if (!reg.is(Tag::Block) || !reg.payload_.block->is_shared()) {
      values.push_back(std::move(reg).value());
      continue;
    }
    const auto first =
        std::ranges::find(shared, reg.payload_.block, [](auto x) { return x.first; });
    if (first == shared.end()) {
      shared.emplace_back(reg.payload_.block, values.size());
      values.push_back(reg.value());
    } else {
      const int64_t bytes = reg.data_ - regs[first->second].data_;
      values.emplace_back(view_at(values[first->second].toTensor(), *reg.layout_, bytes));
    }
  }
  return {Tag::Tuple, {.target = TupleValue::create(std::move(values)).release()}};
}

c10::ArrayRef<IValue> Register::items() const {
  TORCH_CHECK_TYPE(is(Tag::Tuple), "expected a tuple, but got ", value().tagKind());
  return static_cast<TupleValue*>(payload_.target)->elements().asArrayRef();
}

double Register::to_double() const {
  if (is(Tag::Double)) return payload_.real;
  return is(Tag::Int) ? static_cast<double>(payload_.integer) : value().toScalar().toDouble();
}

int64_t Register::bad_int() const {
  C10_THROW_ERROR(TypeError, "expected an int, but got " + value().tagKind());
}

Register Register::item() const {
  const std::optional<Elements> one = elements();
  if (!one || c10::multiply_integers(one->sizes) != 1) return {};
  if (one->dtype == DType::Bool) return boolean(*one->data != std::byte{0});
  if (one->dtype == DType::Float) return real(*reinterpret_cast<float*>(one->data));
  return one->dtype == DType::Double ? real(*reinterpret_cast<double*>(one->data)) : Register();
}

bool Register::is_nonzero() const {
  if (const Register one = is(Tag::Block) ? item() : Register(); one.is(Tag::Bool))
    return one.is_true();
  const IValue held = value();
  return is_tensor() ? held.toTensor().is_nonzero() : to_constant(held).number().value_or(0) != 0;
}

c10::IntArrayRef Register::sizes() const {
  TORCH_CHECK_TYPE(is_tensor(), "expected a tensor, but got ", value().tagKind());
  return is(Tag::Tensor) ? Borrowed(*this)->sizes() : c10::IntArrayRef(layout_->sizes);
}

std::optional<Elements> Register::elements() const {
  if (layout_) {
    if (!layout_->device.is_cpu()) return std::nullopt;
    return Elements{data_, layout_->dtype, layout_->sizes, layout_->strides};
  }
  if (!is(Tag::Tensor)) return std::nullopt;
  const Borrowed tensor(*this);
  if (!is_plain(*tensor) || !tensor->is_cpu() || !tensor->storage().data()) return std::nullopt;
  return Elements{start_of(*tensor), tensor->scalar_type(), tensor->sizes(), tensor->strides()};
}

bool Register::prepare_to_write() {
  if (is(Tag::Block)) return layout_->is_packed && !payload_.block->is_shared();
  if (!is(Tag::Tensor)) return false;
  const Borrowed tensor(*this);
  if (!is_sole_owner(*tensor) || !tensor->is_non_overlapping_and_dense()) return false;
  data_ = static_cast<std::byte*>(tensor->mutable_data_ptr());
  return true;
}

void Register::conform(const Layout& layout) {
  if (is_zero() || layout_ == &layout)
    return;  // Whatever reads a gradient checks that it is there.
  if (is(Tag::Tensor)) {
    const Borrowed tensor(*this);
    if (tensor->scalar_type() == layout.dtype && tensor->device() == layout.device &&
        is_plain(*tensor) && layout.matches(tensor->sizes(), tensor->strides())) {
      TORCH_CHECK(layout.elements == 0 || tensor->storage().data() != nullptr,
                  "a tensor's memory has been freed");
      layout_ = &layout;
      data_ = start_of(*tensor);
      return;
    }
  } else if (layout_ && (layout.fits_block || is(Tag::TensorView)) &&
             layout_->same_layout(layout)) {
    layout_ = &layout;
    return;
  }
  const std::optional<Elements> from = elements();
  if (from && layout.device.is_cpu() && from->dtype == layout.dtype &&
      from->sizes == c10::IntArrayRef(layout.sizes) && layout.elements > 0 &&
      layout.elements <= kernels::cpu::kMaxWalk) {
    Register copy = empty(layout);
    kernels::cpu::Walk(layout.sizes, layout.strides, from->strides)
        .copy(copy.data_, from->data, layout.item_bytes);
    *this = std::move(copy);
    return;
  }
  const at::Tensor tensor = value().toTensor();
  TORCH_CHECK(tensor.scalar_type() == layout.dtype && tensor.device() == layout.device &&
                  tensor.sizes() == c10::IntArrayRef(layout.sizes),
              "expected a tensor of type ", layout.str(), ", but got ", type_of(tensor).str());
  *this = Register(copy_through_aten(tensor, layout));
  conform(layout);
}

bool Register::take_over(Register& dying, const Layout& layout, bool needs_tensor) {
  std::byte* data = dying.data_;
  if (dying.is(Tag::Block)) {
    if (needs_tensor || !layout.fits_block || dying.payload_.block->is_shared()) return false;
    *this = std::move(dying);
  } else {
    if (!dying.is(Tag::Tensor)) return false;
    const Borrowed tensor(dying);
    // A piece of a larger storage would keep the rest of it alive, and a lazy clone, whose context
    // isn't its data, shares its memory.
    if (!is_sole_owner(*tensor) || tensor->nbytes() != tensor->storage().nbytes() ||
        tensor->storage().data_ptr().get_context() != data) {
      return false;
    }
    const bool is_like_new = tensor->sizes() == c10::IntArrayRef(layout.sizes) &&
                             tensor->strides() == c10::IntArrayRef(layout.strides) &&
                             !tensor->unsafeGetTensorImpl()->autograd_meta();
    *this = is_like_new ? std::move(dying) : Register(view_at(*tensor, layout, 0));
  }
  layout_ = &layout;
  data_ = data;
  return true;
}

Holder::~Holder() {
  constexpr size_t kAhead = 16;
  SpareBlocks* spares = SpareBlocks::of_this_thread();
  size_t nested = 0;
  // From the end, so that the next list gets these blocks in the same order.
  for (size_t i = values.size(); i-- > 0;) {
    if (i >= kAhead) values[i - kAhead].prefetch();
    if (values[i].tag() >= Register::Tag::Holder) {
      ++nested;
    } else if (spares) {
      values[i].clear(*spares);
    }
  }
  if (nested == 0) return;
  thread_local Values* pending = nullptr;
  if (Values* outer = pending) {
    for (Register& reg : values) {
      if (reg.tag() >= Register::Tag::Holder) outer->push_back(std::move(reg));
    }
    return;
  }
  pending = &values;
  while (!values.empty()) {
    const Register dying = std::move(values.back());
    values.pop_back();
  }
  pending = nullptr;
}

std::vector<IValue> unpack_list(const IValue& list) {
  const Register held(list);
  std::vector<IValue> entries;
  for (const Register& entry : entries_of(held)) entries.push_back(entry.value());
  return entries;
}

}  // namespace anf::vm
