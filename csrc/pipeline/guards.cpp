#include "pipeline/guards.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "opt/passes.h"
#include "pipeline/strides.h"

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

bool share_a_storage(Arguments arguments) {
  c10::SmallVector<const c10::StorageImpl*, 64> storages;
  for (const IValue& argument : arguments) {
    if (const at::Tensor* tensor = tensor_in(argument))
      storages.push_back(tensor->storage().unsafeGetStorageImpl());
  }
  std::ranges::sort(storages);
  return std::ranges::adjacent_find(storages) != storages.end();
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

Type symbolic_type(const at::Tensor& tensor, const Varying& varying, int& next_symbol) {
  Shape sizes = varying.type.tensor()->sizes;
  const StridePattern pattern(tensor, sizes, varying.gaps_vary);
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (!sizes[d].is_unknown()) continue;
    sizes[d] = Size(Symbol{next_symbol++, Symbol::Range::AtLeastZero, tensor.size(d)});
  }
  Shape strides = pattern.strides(sizes, next_symbol);
  TensorType type{tensor.scalar_type(), tensor.device(), std::move(sizes)};
  if (std::ranges::none_of(strides, &Size::is_unknown)) type.strides = std::move(strides);
  return type;
}

// As a size, each of -1, 0 and 1 has a meaning of its own.
Size symbolic_int(int64_t value, int& next_symbol) {
  if (value >= -1 && value <= 1) return value;
  return Size(
      Symbol{next_symbol++, value > 0 ? Symbol::Range::AtLeastTwo : Symbol::Range::AnyInt, value});
}

}  // namespace

vm::Tier current_tier() {
  const bool is_watched = c10::impl::TorchDispatchModeTLS::any_modes_set();
  return is_watched || !is_optimizing ? vm::Tier::Aten : vm::Tier::Fused;
}

bool is_ordinary(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers({DispatchKey::Python, DispatchKey::Functionalize,
                                           DispatchKey::Batched, DispatchKey::FuncTorchBatched,
                                           DispatchKey::FuncTorchGradWrapper});
  return tensor.key_set().has(DispatchKey::Dense) && !tensor.key_set().has_any(kWrappers) &&
         tensor.has_storage();
}

Guards::Guards(Graph* graph, const std::vector<Varying>& varying)
    : varying_(varying),
      by_position_(graph->parameters.size()),
      written_(written_parameters(graph)) {
  std::vector<Symbol> symbols;
  for (const Varying& argument : varying_) {
    by_position_.at(argument.position) = &argument;
    argument.type.list_symbols(symbols);
  }
  for (const Symbol& symbol : symbols) symbols_ = std::max(symbols_, symbol.number + 1);
}

// The front end's guards should have seen to this, but a wrong symbol would be a wrong answer.
bool Guards::can_vary(Arguments arguments, std::span<const Placement> placements) const {
  // Writes to overlapping arguments are worked out from constant offsets.
  if (std::ranges::any_of(placements, [](const Placement& x) { return x.block >= 0; }))
    return false;
  c10::SmallVector<int64_t, 16> values(symbols_, kUnbound);
  const auto all_sizes = [&](const auto& holds) {
    return std::ranges::all_of(varying_, [&](const Varying& varying) {
      const IValue& argument = arguments[varying.position];
      if (argument.isInt()) return holds(varying.type.size(), argument.toInt());
      const at::Tensor* tensor = tensor_in(argument);
      const TensorType* type = varying.type.tensor();
      return !tensor || (type && std::ranges::equal(type->sizes, tensor->sizes(), holds));
    });
  };
  const auto bind = [&](const Size& size, int64_t value) {
    const Symbol* symbol = size.symbol();
    if (symbol) values[symbol->number] = value;
    return !symbol || symbol->range != Symbol::Range::AtLeastTwo || value >= 2;
  };
  return all_sizes(bind) && all_sizes([&](const Size& size, int64_t value) {
           return size.is_unknown() || size.at({values.data(), values.size()}) == value;
         });
}

std::vector<Placement> Guards::placements(Arguments arguments) const {
  if (written_.empty()) return {};
  std::vector<Placement> placements(arguments.size());
  if (share_a_storage(arguments)) number_blocks(arguments, written_, placements);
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

Key Guards::key(Arguments arguments, Sizes sizes) const {
  TORCH_CHECK_TYPE(arguments.size() == by_position_.size(), "expected ", by_position_.size(),
                   " arguments, but got ", arguments.size());
  if (c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    throw Unsupported("a call under a torch.func transform");
  }
  for (const IValue& argument : arguments) {
    const at::Tensor* tensor = tensor_in(argument);
    if (!tensor) continue;
    if (!is_ordinary(*tensor)) throw Unsupported("an argument that is not a plain dense tensor");
    if (tensor->_fw_grad(0).defined()) throw Unsupported("forward-mode differentiation");
  }
  const std::vector<Placement> placed = placements(arguments);
  const bool varies = sizes == Sizes::Symbolic && !varying_.empty() && can_vary(arguments, placed);
  Key key;
  key.add(2 * static_cast<int64_t>(current_tier()) + (varies ? 1 : 0));
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Varying* varying = by_position_[i];
    const at::Tensor* tensor = tensor_in(arguments[i]);
    if (!tensor) {
      key.add(-1 - static_cast<int64_t>(kind_of(arguments[i])));
      if (varying && !varying->type.value() && arguments[i].isInt()) {
        key.add(varies ? std::clamp<int64_t>(arguments[i].toInt(), -2, 2) : arguments[i].toInt());
      }
      continue;
    }
    int64_t word = tensor->dim() * 2 + (needs_gradient(arguments[i]) ? 1 : 0);
    for (const int byte :
         {static_cast<int>(tensor->scalar_type()), static_cast<int>(tensor->device().type()),
          tensor->device().index() + 1}) {
      word = word * 256 + byte;
    }
    key.add(word);
    if (varying && varies) {
      StridePattern(*tensor, varying->type.tensor()->sizes, varying->gaps_vary).add_to(key);
    } else {
      key.add(tensor->sizes());
      key.add(tensor->strides());
    }
  }
  for (const Placement& placement : placed) {
    if (placement != Placement())
      key.add({placement.block, placement.offset, placement.family, placement.starts_storage});
    key.add(-1);
  }
  return key;
}

Signature Guards::signature(Arguments arguments, Sizes sizes) const {
  Signature signature{.placements = placements(arguments), .tier = current_tier()};
  const bool varies = sizes == Sizes::Symbolic && can_vary(arguments, signature.placements);
  int next_symbol = symbols_;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Varying* varying = by_position_[i];
    signature.requires_grad.push_back(needs_gradient(arguments[i]));
    Type& type = signature.types.emplace_back();
    if (const at::Tensor* tensor = tensor_in(arguments[i])) {
      type =
          varying && varies ? symbolic_type(*tensor, *varying, next_symbol) : vm::type_of(*tensor);
    } else if (!varying || !arguments[i].isInt()) {
      type = kind_of(arguments[i]);
    } else if (varying->type.value()) {
      type = varying->type;  // The graph has this symbol among its constants.
    } else {
      type =
          Type::of(varies ? symbolic_int(arguments[i].toInt(), next_symbol) : arguments[i].toInt());
    }
  }
  return signature;
}

}  // namespace anf
