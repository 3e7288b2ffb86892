#include "lower/loop/lanes.h"

#include <algorithm>

#include "lower/kernel_call.h"
#include "lower/loop/tensors.h"
#include "ops/control.h"
#include "ops/infer.h"
#include "ops/shapes.h"
#include "ops/updates.h"

namespace anf::vm::loop {
namespace {

constexpr int64_t kLeastLanes = 1024;  // Fewer stay in the cache, and repay no thread.

class LaneFinder {
 public:
  LaneFinder(Graph* body, const Manager& manager, const Size& count)
      : body_(body), manager_(manager), results_(results_of(body)), lanes_{count} {}

  std::optional<Lanes> run() {
    for (size_t i = 0; i < results_.size(); ++i) {
      if (dims_in(body_->parameters[i]->type) > 1) return std::nullopt;
    }
    for (const Node* call : manager_.calls(body_)) {
      if (call != body_->output && !keeps_lanes_apart(call)) return std::nullopt;
    }
    return find_sums() ? std::optional(lanes_) : std::nullopt;
  }

 private:
  // The most that any of its tensors has.
  int64_t dims_in(const Type& type) const {
    if (type.tensor()) return std::ranges::count(type.tensor()->sizes, lanes_.count);
    int64_t most = 0;
    for (const Type& element : type.elements()) most = std::max(most, dims_in(element));
    return most;
  }

  // Every task can read all of a tensor that no trip changes.
  bool is_invariant(const Node* node) const {
    const auto position = std::ranges::find(body_->parameters, node) - body_->parameters.begin();
    return node->is_parameter() && position >= std::ssize(results_);
  }

  bool keeps_lanes_apart(const Node* call) {
    // A size that equals the lanes' by chance would be taken for them.
    if (!call->primitive() || is_control(call) || has_sizes_of_its_own(call)) return false;
    if (call->calls("select.int") && is_invariant(call->operand(0)))
      return dims_in(call->type) <= 1;
    int64_t most = dims_in(call->type);
    bool all_have_lanes = most == 1;
    for (const Node* operand : call->operands()) {
      most = std::max(most, dims_in(operand->type));
      const NodeSpan parts = operand->calls(Op::Tuple) ? operand->operands() : NodeSpan();
      const auto lacks = [&](const Node* x) { return x->type.tensor() && dims_in(x->type) != 1; };
      all_have_lanes &= !lacks(operand) && std::ranges::none_of(parts, lacks);
    }
    if (most != 1) return most == 0;
    for (const Op op : {Op::Tuple, Op::GetItem, Op::After, Op::Present, Op::ListAdd, Op::ListGet,
                        Op::Accumulate, Op::Materialize}) {
      if (call->calls(op)) return true;
    }
    const std::optional<Space> space = region_space(call);
    if ((space && space->is_elementwise) || call->calls("full") || call->calls("expand"))
      return true;
    const bool is_sum = call->calls(Family::Sum) || call->calls(Family::Mean);
    if (is_sum && dims_in(call->type) == 0) return parts_.insert(call).second;
    return all_have_lanes && (is_sum || changes_one_dimension(call));
  }

  // If the lanes are there both before and after such a call, they were not the one that changed.
  bool changes_one_dimension(const Node* call) const {
    if (call->calls(Op::WriteAt) || call->calls(Op::AddAt)) {
      const size_t count = call->operands().size();
      // It has a value and one step, and perhaps an option between them.
      const size_t least = position_of_how(call->primitive()->op) + 2 + kStepOperands;
      if (count < least || count >= least + kStepOperands) return false;
      const Shape& sizes = call->type.tensor()->sizes;
      const auto dim = wrap_dim(call->operand(count - kStepOperands)->type, std::ssize(sizes));
      return dim && sizes[*dim] != lanes_.count;
    }
    constexpr std::array kNames = {"unsqueeze", "squeeze.dim",   "detach", "alias",
                                   "t",         "transpose.int", "permute"};
    return takes_part(call) || call->calls(Family::Split) || call->calls(Family::Embed) ||
           call->calls(Family::Concat) || call->calls(Family::Largest) ||
           call->calls(Family::Smallest) ||
           std::ranges::any_of(kNames, [&](const char* name) { return call->calls(name); });
  }

  // A block has only its own part of a sum over the lanes, and so of whatever comes of that, on
  // this trip or a later one. The parts add up to the whole if all those calls are linear.
  bool find_sums() {
    const auto is_part = [&](const Node* x) { return parts_.contains(x); };
    for (size_t known = 0; known < parts_.size();) {
      known = parts_.size();
      for (const Node* call : manager_.calls(body_)) {
        if (call == body_->output || std::ranges::none_of(call->operands(), is_part)) continue;
        parts_.insert(call);
      }
      for (size_t i = 0; i < results_.size(); ++i) {
        if (is_part(results_[i])) parts_.insert(*lanes_.sums.insert(body_->parameters[i]).first);
      }
    }
    return std::ranges::all_of(parts_, [&](const Node* part) {
      if (!part->type.tensor() || dims_in(part->type) > 0) return false;
      return !part->is_call() || std::ranges::none_of(part->operands(), is_part) || is_linear(part);
    });
  }

  // In its operands that are parts, of which it has some.
  bool is_linear(const Node* call) const {
    const auto is_part = [&](size_t i) { return parts_.contains(call->operand(i)); };
    if (call->calls(Op::Accumulate) || call->calls("add.Tensor") || call->calls("sub.Tensor"))
      return is_part(0) && is_part(1);
    if (call->calls(Op::AddAt)) {
      const size_t how = position_of_how(Op::AddAt);
      return call->operand(how)->type.is(Kind::None) && is_part(0) && is_part(how + 1);
    }
    if (call->calls("mul.Tensor") || call->calls("mul.Scalar")) return is_part(0) != is_part(1);
    if (call->calls("div.Tensor") || call->calls("div.Scalar")) return !is_part(1);
    return call->calls("neg") || call->calls(Family::Sum) || call->calls(Family::Embed) ||
           (call->primitive()->is_view && is_part(0));
  }

  Graph* body_;
  const Manager& manager_;
  Nodes results_;
  Lanes lanes_;
  NodeSet parts_;  // The values of which a block has only a term.
};

}  // namespace

std::optional<Lanes> find_lanes(Graph* body, const Manager& manager) {
  Size longest = 0;
  for (const Node* result : results_of(body)) {
    const TensorType* type = result->type.tensor();
    for (const Size& size : type && type->has_sizes() ? type->sizes : Shape())
      longest = size.hint() > longest.hint() ? size : longest;
  }
  return longest.hint() < kLeastLanes ? std::nullopt : find_lanes(body, manager, longest);
}

std::optional<Lanes> find_lanes(Graph* body, const Manager& manager, const Size& count) {
  return LaneFinder(body, manager, count).run();
}

}  // namespace anf::vm::loop
