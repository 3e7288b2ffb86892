#include "runtime/values.h"

#include "ir/graph.h"

namespace anf::vm {

IValue to_runtime(const Value& constant, SymbolValues values) {
  if (constant.is<Zero>()) return zero();
  if (const auto* value = constant.as<bool>()) return *value;
  if (const auto* value = constant.as<int64_t>()) return *value;
  if (const auto* value = constant.as<double>()) return *value;
  if (const auto* value = constant.as<std::complex<double>>()) return c10::complex<double>(*value);
  if (const auto* value = constant.as<std::string>()) return *value;
  if (const auto* value = constant.as<DType>()) return *value;
  if (const auto* value = constant.as<Device>()) return *value;
  if (const auto* elements = constant.tuple()) {
    std::vector<IValue> items;
    items.reserve(elements->size());
    for (const Value& element : *elements) items.push_back(to_runtime(element, values));
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (const auto* size = constant.as<Size>()) return size->at(values);
  return {};  // None, a token, or an object that its instruction reads from the bytecode.
}

Value to_constant(const IValue& value) {
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isBool()) return value.toBool();
  if (value.isComplexDouble()) return std::complex<double>(value.toComplexDouble());
  if (value.isNone()) return None{};
  TORCH_CHECK_TYPE(is_zero(value), "expected a number, but got ", value.tagKind());
  return Zero{};
}

std::vector<IValue> unpack_tuple(IValue tuple) {
  const auto held = std::move(tuple).toTuple();
  return held.use_count() == 1 ? std::move(*held).elements().vec() : held->elements().vec();
}

Type type_of(const at::Tensor& tensor) {
  return TensorType{tensor.scalar_type(), tensor.device(), shape_of(tensor.sizes()),
                    shape_of(tensor.strides())};
}

bool is_unusual_but_plain(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kSpecial(
      {DispatchKey::Python, DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor,
       DispatchKey::Functionalize, DispatchKey::Batched, DispatchKey::FuncTorchBatched,
       DispatchKey::FuncTorchGradWrapper});
  const c10::DispatchKeySet keys = tensor.key_set();
  return keys.has(DispatchKey::Dense) && !keys.has_any(kSpecial) && tensor.has_storage();
}

bool is_sole_owner(const at::Tensor& tensor) {
  // Memory that can't be resized is borrowed, from NumPy or another process.
  return tensor.use_count() == 1 && is_plain(tensor) && tensor.storage().use_count() == 1 &&
         tensor.storage().resizable();
}

at::Tensor view_of(const at::Tensor& base, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                   int64_t offset) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), base.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, base.storage_offset() + offset);
  return view;
}

}  // namespace anf::vm
