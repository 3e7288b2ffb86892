#include "pipeline/segment_saving.h"

#include <algorithm>

#include "lower/kernel_call.h"
#include "lower/rows/grouping.h"
#include "ops/aliasing.h"
#include "ops/control.h"
#include "ops/elementwise.h"
#include "ops/updates.h"
#include "transforms/saving.h"

namespace anf {
namespace {

// What computing a value again costs, as a share of what saving it does.
constexpr int64_t kCheapShare = 32;
constexpr int64_t kExpensiveShare = 6;
constexpr int64_t kRowBlockShare = 4;

// In bytes, of the tensors that a control call's bodies make anew.
int64_t largest_computed_in(const Node* control) {
  int64_t largest = 0;
  for (Graph* body : bodies_of(control)) {
    const Manager manager(body);
    for (const Graph* graph : manager.graphs()) {
      for (const Node* call : manager.calls(graph)) {
        if (call->calls(Op::Aten) && !view_call(call) && updated_by(call).empty())
          largest = std::max(largest, bytes_of(call));
      }
    }
  }
  return largest;
}

class SegmentCosts : public SavingCosts {
 public:
  SegmentCosts(const Forward& forward, const SegmentCalls& segment, Graph* backward)
      : forward_(forward),
        manager_(backward),
        needed_(manager_.free_variables(backward)),
        own_(segment.calls.begin(), segment.calls.end()) {
    for (Node* node : needed_) note_read(node);
    for (Node* node : forward.controls->replay_inputs(needed_)) {
      note_read(node);
      stored_.insert(memory_owner(node));
      in_controls_.insert(memory_owner(node));
      needed_.push_back(node);
    }
    for (const Node* call : segment.calls) {
      for (Node* argument : forward.controls->k().saved_by_rules(call))
        eager_saves_.insert(memory_owner(argument));
      largest_in_controls_ = std::max(largest_in_controls_, largest_computed_in(call));
      // Eager's checkpoint keeps its inputs.
      if (call->origin.recompute == 0) continue;
      for (Node* operand : flat_operands(call)) eager_saves_.insert(memory_owner(operand));
    }
  }

  std::vector<Saving> run() {
    std::vector<Saving> saved;
    for (Node* node : choose_saved(needed_, *this)) {
      if (node->type.is(Kind::Tuple))
        throw Unsupported("a gradient that reads a list", node->origin);
      saved.push_back(
          {node, needs_copy(node), may_change(node), bytes_of(node) <= largest_in_controls_});
    }
    return saved;
  }

 private:
  bool fuses(const Node* call) const {
    const auto space = forward_.tier == vm::Tier::Fused ? vm::region_space(call) : std::nullopt;
    return space && space->is_elementwise;
  }

  // A value can be computed again inside its reader's kernel only if that is a region, which reads
  // it directly, or a product that runs in row blocks. A test for equality, as amax's gradient
  // makes, must see forward's very bits.
  void note_read(Node* node) {
    const bool is_list = node->calls(Op::Tuple);
    for (Node* read : is_list ? flat_operands(node) : Nodes{node}) {
      if (is_list) eager_saves_.insert(memory_owner(read));
      // A product reads [n, d, w] as [n d, w], which is still a block of rows at a time.
      const auto multiplies = [&](const Use& use) { return is_in_product(use.user); };
      const bool is_folded = read->calls(Family::Reshape) && !aliased(read->operand(0)) &&
                             std::ranges::all_of(manager_.uses(read), multiplies);
      if (is_list || (aliased(read) && !is_folded)) stored_.insert(memory_owner(read));
      for (const Use& use : manager_.uses(read)) {
        (use.user && is_control(use.user) ? in_controls_ : eager_saves_).insert(memory_owner(read));
        if (is_in_region(use.user)) continue;
        const bool is_in_row_blocks = vm::suits_row_blocks(read->type) && is_in_product(use.user);
        (is_in_row_blocks ? multiplied_ : stored_).insert(memory_owner(read));
      }
    }
  }

  static bool is_in_region(const Node* user) {
    return user && vm::region_space(user) && !view_call(user) && !user->calls("eq.Tensor") &&
           !user->calls("ne.Tensor");
  }

  bool is_in_product(const Node* user) const {
    const auto multiplies = [](const Use& use) { return use.user && use.user->calls("mm"); };
    return user && (user->calls("mm") ||
                    (user->calls("t") && std::ranges::all_of(manager_.uses(user), multiplies)));
  }

  bool needs_copy(Node* node) const {
    const Node* owner = memory_owner(node);
    return node->type.tensor() &&
           (forward_.overwritten.contains(owner) ||
            (forward_.shared.contains(owner) && !eager_saves_.contains(owner) &&
             !in_controls_.contains(owner)));
  }

  bool may_change(Node* node) const {
    const Node* owner = memory_owner(node);
    return node->type.tensor() && !needs_copy(node) && !eager_saves_.contains(owner) &&
           (forward_.shared.contains(owner) || is_opaque(owner));
  }

  int64_t of_saving(Node* node) const override {
    const Node* owner = memory_owner(node);
    if (node->type.is(Kind::Tuple)) return kProhibitive;
    const bool is_free = forward_.shared.contains(owner) && !needs_copy(node);
    // The 1 prefers a base to its view, and a value as it is to a copy.
    const int64_t cost =
        (is_free ? 0 : bytes_of(owner)) + (owner != node || needs_copy(node) ? 1 : 0);
    return forward_.transient.contains(node) ? cost * kReluctance : cost;
  }

  // Backward can be differentiated again only if what it computes has a history in this segment.
  std::optional<int64_t> of_computing(Node* node) const override {
    if (node->calls(Op::Tuple)) return 0;
    if (!node->is_call() || node->pinned ||
        (forward_.active.contains(node) && !own_.contains(node)))
      return {};
    const Node* call = node->calls(Op::GetItem) ? node->operand(0) : node;
    if (!call->calls(Op::Aten) || call->primitive()->has_effect || call->pinned)
      return std::nullopt;
    if (view_call(node) || node->calls("full") || forward_.transient.contains(call)) return 0;
    if (stored_.contains(node) || !fuses(node)) return std::nullopt;
    const bool is_expensive = find_formula(*node->primitive())->is_expensive;
    if (!multiplied_.contains(node)) {
      return 1 + bytes_of(node) / (is_expensive ? kExpensiveShare : kCheapShare);
    }
    return is_expensive ? std::nullopt : std::optional(1 + bytes_of(node) / kRowBlockShare);
  }

  const Forward& forward_;
  Manager manager_;
  Nodes needed_;
  NodeSet own_;
  NodeSet eager_saves_;  // As the owners of their memory.
  NodeSet in_controls_;  // Read by the backward or the replay of a branch or loop.
  NodeSet stored_;       // Backward needs these in memory.
  NodeSet multiplied_;   // And these only a row block at a time.
  int64_t largest_in_controls_ = 0;
};

}  // namespace

std::vector<Saving> saved_by_segment(const Forward& forward, const SegmentCalls& segment,
                                     Graph* backward) {
  return SegmentCosts(forward, segment, backward).run();
}

}  // namespace anf
