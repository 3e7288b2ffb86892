// The autograd node of one segment.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "autograd/snapshot.h"
#include "autograd/versions.h"
#include "pipeline/function.h"

namespace anf {

class AnfBackward : public torch::autograd::Node {
 public:
  AnfBackward(std::shared_ptr<const Compiled> compiled, size_t segment,
              torch::autograd::edge_list&& edges);

  // One call for each of the segment's saved values, once the outputs have their history.
  void save(const IValue& value);

  std::string name() const override { return "AnfBackward"; }
  void will_release_variables() override { is_last_run_ = true; }
  void release_variables() override;

  // For PyTorch's compiled autograd. See compiled_autograd.cpp.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  torch::autograd::variable_list apply_with_saved(
      const torch::autograd::variable_list& douts,
      torch::dynamo::autograd::SwapSavedVariables& saved) override;

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& douts) override;
  torch::autograd::variable_list run(torch::autograd::variable_list douts, bool replays);
  // Puts copies in the place of the saved tensors that have changed. Says whether it ever has.
  bool restore_changed();
  // `is_read` is empty if backward may read any of them.
  std::vector<IValue> unpack(bool replays, const std::vector<bool>& is_read = {});
  bool is_change_harmless(size_t position) const;
  at::Tensor with_history(const at::Tensor& tensor, const Segment::Saved& saved);

  std::shared_ptr<const Compiled> compiled_;
  size_t segment_;
  std::vector<std::variant<IValue, torch::autograd::SavedVariable>> saved_;
  std::vector<std::pair<size_t, Snapshot>> snapshots_;  // With their positions in `saved_`.
  bool is_restored_ = false;
  std::atomic<bool> is_last_run_ = false;
  bool has_lost_tape_ = false;
  mutable at::Tensor ticket_;  // Only under compiled autograd.
};

// A new tensor with the same memory and version counter, and no history.
at::Tensor without_history(const at::Tensor& tensor);

}  // namespace anf
