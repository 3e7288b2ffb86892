#include "pipeline/guards.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "opt/passes.h"

namespace anf {
namespace {

using c10::DispatchKey;

bool needs_gradient(const IValue& argument) {
  return argument.isTensor() && c10::GradMode::is_enabled() && argument.toTensor().requires_grad();
}

const at::Tensor* tensor_in(const IValue& argument) {
  return argument.isTensor() && argument.toTensor().defined() ? &argument.toTensor() : nullptr;
}

Kind kind_of(const IValue& argument) {
  if (argument.isInt()) return Kind::Int;
  return argument.isCapsule() ? Kind::List : Type::of(vm::to_constant(argument)).kind();
}

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  if (a.storage().unsafeGetStorageImpl() != b.storage().unsafeGetStorageImpl()) return false;
  const auto start = [](const at::Tensor& x) { return x.storage_offset() * x.itemsize(); };
  const auto end = [](const at::Tensor& x) {
    return at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize(),
                                            x.storage_offset());
  };
  return a.numel() > 0 && b.numel() > 0 && start(a) < end(b) && start(b) < end(a);
}

const c10::TensorImpl* autograd_base(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base().unsafeGetTensorImpl() : tensor.unsafeGetTensorImpl();
}

// Arguments that overlap a written one, or each other through it, get the number of the first.
void number_blocks(Arguments arguments, std::span<const size_t> written,
                   std::vector<Placement>& placements) {
  std::unordered_multimap<const c10::StorageImpl*, size_t> by_storage;
  for (size_t i : written) {
    if (const at::Tensor* tensor = tensor_in(arguments[i]))
      by_storage.emplace(tensor->storage().unsafeGetStorageImpl(), i);
  }
  std::unordered_map<const c10::StorageImpl*, int> blocks;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const at::Tensor* tensor = tensor_in(arguments[i]);
    if (!tensor) continue;
    const c10::StorageImpl* storage = tensor->storage().unsafeGetStorageImpl();
    for (auto [entry, end] = by_storage.equal_range(storage); entry != end; ++entry) {
      const at::Tensor& other = arguments[entry->second].toTensor();
      if (entry->second == i || !overlap(*tensor, other)) continue;
      if (tensor->dtype() != other.dtype() || !vm::is_plain(*tensor) || !vm::is_plain(other)) {
        throw Unsupported("a write to an argument that another reads as a different type");
      }
      placements[i].block = placements[entry->second].block =
          blocks.try_emplace(storage, static_cast<int>(i)).first->second;
    }
  }
}

}  // namespace

vm::Tier current_tier() {
  const bool is_watched = c10::impl::TorchDispatchModeTLS::any_modes_set();
  return is_watched || !is_optimizing ? vm::Tier::Aten : vm::Tier::Raw;
}

bool is_ordinary(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers({DispatchKey::Python, DispatchKey::Functionalize,
                                           DispatchKey::Batched, DispatchKey::FuncTorchBatched,
                                           DispatchKey::FuncTorchGradWrapper});
  return tensor.key_set().has(DispatchKey::Dense) && !tensor.key_set().has_any(kWrappers) &&
         tensor.has_storage();
}

Guards::Guards(Graph* graph, const std::vector<size_t>& fixed, const Dimensions& loose)
    : is_fixed_(graph->parameters.size()),
      loose_(graph->parameters.size()),
      written_(written_parameters(graph)) {
  for (size_t position : fixed) is_fixed_.at(position) = true;
  for (auto [position, dim] : loose) loose_.at(position).push_back(dim);
}

std::optional<Shape> Guards::loose_sizes(size_t position, const at::Tensor& tensor) const {
  if (loose_[position].empty() || !tensor.is_contiguous() || !written_.empty()) return std::nullopt;
  Shape sizes = tensor.sizes().vec();
  for (int64_t dim : loose_[position]) sizes.at(dim) = kUnknown;
  return sizes;
}

std::vector<Placement> Guards::placements(Arguments arguments) const {
  if (written_.empty()) return {};
  std::vector<Placement> placements(arguments.size());
  number_blocks(arguments, written_, placements);
  for (size_t i : written_) {
    if (const at::Tensor* tensor = tensor_in(arguments[i]))
      placements[i].starts_storage = tensor->storage_offset() == 0;
  }
  for (size_t i = 0; i < placements.size(); ++i) {
    Placement& placement = placements[i];
    if (placement.block < 0) continue;
    const at::Tensor& tensor = arguments[i].toTensor();
    placement.starts_storage = tensor.storage_offset() == 0;
    for (size_t j = 0; j < placements.size(); ++j) {
      if (placements[j].block != placement.block) continue;
      const at::Tensor& other = arguments[j].toTensor();
      placement.offset =
          std::max(placement.offset, tensor.storage_offset() - other.storage_offset());
      if (autograd_base(other) == autograd_base(tensor)) placement.family = static_cast<int>(j);
    }
  }
  return placements;
}

Key Guards::make_key(Arguments arguments, bool with_shapes) const {
  TORCH_CHECK_TYPE(arguments.size() == is_fixed_.size(), "expected ", is_fixed_.size(),
                   " arguments, but got ", arguments.size());
  if (c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    throw Unsupported("a call under a torch.func transform");
  }
  Key key;
  key.add(static_cast<int64_t>(current_tier()));
  for (size_t i = 0; i < arguments.size(); ++i) {
    const at::Tensor* tensor = tensor_in(arguments[i]);
    if (!tensor) {
      key.add(-1 - static_cast<int64_t>(kind_of(arguments[i])));
      if (with_shapes && is_fixed_[i] && arguments[i].isInt()) key.add(arguments[i].toInt());
      continue;
    }
    if (!is_ordinary(*tensor)) throw Unsupported("an argument that is not a plain dense tensor");
    if (tensor->_fw_grad(0).defined()) throw Unsupported("forward-mode differentiation");
    int64_t word = tensor->dim() * 2 + (needs_gradient(arguments[i]) ? 1 : 0);
    for (const int byte :
         {static_cast<int>(tensor->scalar_type()), static_cast<int>(tensor->device().type()),
          tensor->device().index() + 1}) {
      word = word * 256 + byte;
    }
    key.add(word);
    if (!with_shapes) continue;
    if (const auto sizes = loose_sizes(i, *tensor)) {
      key.add(*sizes);
      continue;
    }
    key.add(tensor->sizes());
    key.add(tensor->strides());
  }
  for (const Placement& placement : placements(arguments)) {
    if (placement != Placement())
      key.add({placement.block, placement.offset, placement.family, placement.starts_storage});
    key.add(-1);
  }
  return key;
}

Key Guards::key(Arguments arguments) const { return make_key(arguments, true); }

std::optional<Key> Guards::shapeless_key(Arguments arguments) const {
  const bool is_usual =
      std::ranges::all_of(
          arguments,
          [](const IValue& x) { return !tensor_in(x) || x.toTensor().is_contiguous(); }) &&
      std::ranges::all_of(placements(arguments),
                          [](const Placement& placement) { return placement.block < 0; });
  return is_usual ? std::optional(make_key(arguments, false)) : std::nullopt;
}

Signature Guards::signature(Arguments arguments) const {
  Signature signature{.placements = placements(arguments), .tier = current_tier()};
  for (size_t i = 0; i < arguments.size(); ++i) {
    signature.requires_grad.push_back(needs_gradient(arguments[i]));
    if (const at::Tensor* tensor = tensor_in(arguments[i])) {
      const auto sizes = loose_sizes(i, *tensor);
      signature.types.push_back(
          sizes ? TensorType::dense(tensor->scalar_type(), tensor->device(), *sizes)
                : vm::type_of(*tensor));
    } else if (is_fixed_[i] && arguments[i].isInt()) {
      signature.types.push_back(Type::of(arguments[i].toInt()));
    } else {
      signature.types.emplace_back(kind_of(arguments[i]));
    }
  }
  return signature;
}

}  // namespace anf
