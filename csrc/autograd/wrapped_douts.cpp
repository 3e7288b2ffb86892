#include "autograd/wrapped_douts.h"

#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/ops/_make_dual.h>
#include <ATen/ops/_unpack_dual.h>
#include <ATen/ops/stack.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <map>

#include "ir/manager.h"
#include "runtime/batches.h"

namespace anf {
namespace {

using torch::autograd::variable_list;

constexpr c10::DispatchKeySet kUnderTransform({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                               c10::DispatchKey::FuncTorchDynamicLayerBackMode});

// One vmap among those that are nested. `is_grads_batched` and `vectorize` use an older kind than
// torch.vmap, and come inside it.
struct VmapLevel {
  bool is_older;
  int64_t number;

  auto operator<=>(const VmapLevel&) const = default;
};

// The plain tensor inside a batch. It starts with a dimension for each level that is added.
at::Tensor unwrap_batch(const at::Tensor& batch, std::vector<VmapLevel>& levels) {
  if (const auto* older = at::maybeGetBatchedImpl(batch)) {
    const at::Tensor plain = unwrap_batch(older->value(), levels);
    const int64_t outer = std::ssize(levels);
    std::vector<int64_t> from, to;
    for (const at::BatchDim& dim : older->bdims()) {
      from.push_back(outer + dim.dim());
      to.push_back(std::ssize(levels));
      levels.push_back({true, dim.level()});
    }
    return plain.movedim(from, to);
  }
  const std::optional<vm::Batch> newer = vm::batch_in(batch);
  if (!newer) return batch;
  const at::Tensor plain = unwrap_batch(newer->samples, levels);
  const int64_t outer = std::ssize(levels);
  levels.push_back({false, newer->level});
  return plain.movedim(outer + newer->dim, outer);
}

bool has_rule_of_users(Graph* forward) {
  const Manager manager(forward);
  return std::ranges::any_of(manager.graphs(), [&](const Graph* graph) {
    return std::ranges::any_of(manager.calls(graph),
                               [](const Node* call) { return call->calls(Op::WithRule); });
  });
}

}  // namespace

bool are_batched(const variable_list& douts) {
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kUnderTransform) ||
         std::ranges::any_of(douts, [](const at::Tensor& dout) {
           return dout.defined() && at::isBatchedTensor(dout);
         });
}

variable_list pull_each_sample(const variable_list& douts, Pull pull) {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard outside(keys.included_ - kUnderTransform, keys.excluded_);
  variable_list plain = douts;
  std::vector<std::vector<VmapLevel>> levels(douts.size());
  std::map<VmapLevel, int64_t> counts;
  for (size_t i = 0; i < douts.size(); ++i) {
    if (douts[i].defined()) plain[i] = unwrap_batch(douts[i], levels[i]);
    for (int64_t d = 0; const VmapLevel level : levels[i]) counts[level] = plain[i].size(d++);
  }
  std::vector<int64_t> sizes;
  for (const auto& [level, count] : counts) sizes.push_back(count);
  const int64_t total = c10::multiply_integers(sizes);
  TORCH_CHECK_NOT_IMPLEMENTED(total > 0, "create_graph for an empty batch of gradients");

  std::vector<variable_list> samples(total, variable_list(douts.size()));
  for (size_t i = 0; i < douts.size(); ++i) {
    if (!douts[i].defined()) continue;
    at::Tensor rows = plain[i].unsqueeze(0);
    std::vector<int64_t> shape = rows.sizes().vec();
    for (int64_t d = 1; const auto& [level, count] : counts) {
      if (std::ranges::count(levels[i], level) == 0) {
        rows = rows.unsqueeze(d);
        shape.insert(shape.begin() + d, count);
      }
      ++d;
    }
    rows = rows.expand(shape).flatten(0, std::ssize(counts));
    for (size_t next = 0; const at::Tensor& row : rows.unbind(0)) samples[next++][i] = row;
  }
  for (variable_list& sample : samples) sample = pull(std::move(sample));

  variable_list gradients = samples[0];
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined() || counts.empty()) continue;
    variable_list rows;
    for (const variable_list& sample : samples) rows.push_back(sample[i]);
    gradients[i] = at::stack(rows).unflatten(0, sizes);
    for (const auto& [level, count] : counts) {
      gradients[i] = level.is_older ? at::addBatchDim(gradients[i], level.number, 0)
                                    : vm::wrap({gradients[i], 0, level.number});
    }
  }
  return gradients;
}

bool have_tangents(const variable_list& douts) {
  return std::ranges::any_of(
      douts, [](const at::Tensor& dout) { return dout.defined() && dout._fw_grad(0).defined(); });
}

variable_list pull_duals(const variable_list& douts, Graph* forward, Pull pull) {
  TORCH_CHECK_NOT_IMPLEMENTED(!has_rule_of_users(forward), "a gradient with a tangent cannot pass ",
                              "through compiled code that has an autograd.Function or a hook");
  variable_list primals(douts.size());
  variable_list tangents(douts.size());
  for (size_t i = 0; i < douts.size(); ++i) {
    if (douts[i].defined()) std::tie(primals[i], tangents[i]) = at::_unpack_dual(douts[i], 0);
  }
  variable_list gradients = pull(std::move(primals));
  tangents = pull(std::move(tangents));
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (tangents[i].defined()) gradients[i] = at::_make_dual(gradients[i], tangents[i], 0);
  }
  return gradients;
}

at::Tensor as_dense(const at::Tensor& dout) {
  if (dout._is_zerotensor()) return dout.clone();
  return dout.layout() == at::kStrided ? dout : dout.to_dense();
}

}  // namespace anf
