#include "autograd/node.h"

#include "autograd/call.h"
#include "autograd/wrapped_douts.h"

namespace anf {

using torch::autograd::Edge;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

at::Tensor without_history(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  return at::Tensor(impl->shallow_copy_and_detach(impl->version_counter(), true));
}

AnfBackward::AnfBackward(std::shared_ptr<const Compiled> compiled, size_t segment,
                         torch::autograd::edge_list&& edges)
    : Node(std::move(edges)), compiled_(std::move(compiled)), segment_(segment) {
  saved_.reserve(compiled_->plan.saved[segment].size());
}

void AnfBackward::save(const IValue& value) {
  if (!value.isTensor()) {
    saved_.emplace_back(value);
    return;
  }
  const at::Tensor& tensor = value.toTensor();
  const Segment::Saved& facts = compiled_->plan.segments[segment_].saved()[saved_.size()];
  if (facts.may_change && tensor.defined() && !tensor.is_inference())
    snapshots_.emplace_back(saved_.size(), Snapshot(tensor, facts.is_copy_cheap));
  const bool is_output = tensor.defined() && torch::autograd::impl::grad_fn_unsafe(tensor) == this;
  saved_.emplace_back(SavedVariable(tensor, is_output));
}

void AnfBackward::release_variables() {
  const std::scoped_lock lock(mutex_);
  ticket_.reset();
  snapshots_.clear();
  for (auto& entry : saved_) {
    if (auto* variable = std::get_if<SavedVariable>(&entry)) {
      variable->reset_data();
    } else if (std::get<IValue>(entry).isCapsule()) {
      entry = IValue();
      has_lost_tape_ = true;
    }
  }
}

at::Tensor AnfBackward::with_history(const at::Tensor& tensor, const Segment::Saved& saved) {
  using History = Segment::Saved::History;
  Edge edge;
  if (saved.history == History::Input) edge = next_edge(saved.edge);
  if (saved.history == History::Output) {
    // Hidden outputs cost nothing until the first create_graph, which meets them in order.
    if (saved.edge == num_inputs()) {
      tensor.defined() ? add_input_metadata(tensor) : add_input_metadata(undefined_input());
    }
    edge = {getptr(), static_cast<uint32_t>(saved.edge)};
  }
  if (!tensor.defined() || torch::autograd::impl::gradient_edge(tensor) == edge) return tensor;
  at::Tensor alias = without_history(tensor);
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(alias, std::move(edge));
  return alias;
}

bool AnfBackward::restore_changed() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [position, snapshot] : snapshots_) {
    if (!snapshot.copy().defined() || !snapshot.has_changed()) continue;
    saved_[position] = SavedVariable(snapshot.copy(), false);
    is_restored_ = true;
  }
  return is_restored_;
}

// For a tensor that only a replay would read.
bool AnfBackward::is_change_harmless(size_t position) const {
  const auto found = std::ranges::find(snapshots_, position, [](auto& x) { return x.first; });
  if (found == snapshots_.end() || !found->second.has_changed()) return false;
  return std::ranges::none_of(saved_, [&](const auto& entry) {
    const auto* value = std::get_if<IValue>(&entry);
    return value && found->second.may_be_in(*value);
  });
}

std::vector<IValue> AnfBackward::unpack(bool replays, const std::vector<bool>& is_read) {
  const bool create_graph = replays && c10::GradMode::is_enabled();
  const std::scoped_lock lock(mutex_);
  const std::vector<Segment::Saved>& facts = compiled_->plan.segments[segment_].saved();
  TORCH_CHECK(!has_lost_tape_, torch::autograd::ERR_BACKWARD_TWICE);
  std::vector<IValue> values;
  values.reserve(saved_.size() + num_inputs());
  for (size_t i = 0; i < saved_.size(); ++i) {
    if (replays && facts[i].history == Segment::Saved::History::Replayed) continue;
    const auto* variable = std::get_if<SavedVariable>(&saved_[i]);
    if (!variable) {
      values.push_back(std::get<IValue>(saved_[i]));
    } else if (!is_read.empty() && !is_read[i] && is_change_harmless(i)) {
      values.push_back(vm::zero());
    } else if (create_graph) {
      values.emplace_back(with_history(variable->unpack(getptr()), facts[i]));
    } else {
      values.emplace_back(variable->unpack(getptr()));
    }
  }
  return values;
}

variable_list AnfBackward::apply(variable_list&& douts) {
  // Residuals may hold what has changed, so they are made again, as for create_graph.
  const bool replays = restore_changed() || c10::GradMode::is_enabled();
  const bool is_batch = replays && are_batched(douts);
  if (!is_batch && !have_tangents(douts)) return run(std::move(douts), replays);
  is_last_run_ = false;  // It runs several times, and the engine releases it afterwards.
  const auto pull = [this](variable_list part) { return apply(std::move(part)); };
  return is_batch ? pull_each_sample(douts, pull) : pull_duals(douts, compiled_->plan.graph, pull);
}

variable_list AnfBackward::run(variable_list douts, bool replays) {
  const bool create_graph = c10::GradMode::is_enabled();
  for (at::Tensor& dout : douts) {
    if (replays && dout.defined() && !is_ordinary(dout)) dout = as_dense(dout);
  }
  std::vector<bool> wanted(num_outputs());
  for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
  const auto backward = compiled_->backward(segment_, douts, wanted, replays);

  std::vector<IValue> arguments = unpack(replays, backward->is_read);
  // The VM is then the only owner, and frees each saved tensor after its last use.
  if (is_last_run_) release_variables();
  for (at::Tensor& dout : douts) {
    if (dout.defined()) arguments.emplace_back(std::move(dout));
  }
  std::vector<IValue> results;
  if (const auto& executable = backward->executable) {
    results = vm::unpack_tuple(executable->run(std::move(arguments)));
  } else {
    const auto compiled = backward->function->compiled_for(arguments);
    results = call(compiled, std::move(arguments));
  }

  variable_list gradients;
  gradients.reserve(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    at::Tensor gradient = results[i].isTensor() ? std::move(results[i]).toTensor() : at::Tensor();
    // A leaf, whose node has no edges, may adopt its gradient and later add to it in place. It can
    // tell that a tensor is shared, but not that a view made below autograd is.
    if (!create_graph && gradient.defined() && gradient.has_storage() &&
        gradient.storage().use_count() > 1 && gradient.is_non_overlapping_and_dense() &&
        next_edge(i).is_valid() && next_edge(i).function->next_edges().empty()) {
      gradient = gradient.clone();
    }
    gradients.push_back(std::move(gradient));
  }
  return gradients;
}

}  // namespace anf
