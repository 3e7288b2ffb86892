#include "lower/loop/order.h"

#include <algorithm>

#include "lower/loop/tensors.h"
#include "ops/aliasing.h"
#include "ops/control.h"

namespace anf::vm::loop {
namespace {

// Gives each call a stage. The calls of one stage keep their order, and can share its nests.
class Stages {
 public:
  Stages(const Manager& manager, const Graph* body) : manager_(manager) {
    for (const Node* call : manager.calls(body)) {
      if (call != body->output) add(call);
    }
    std::ranges::for_each(calls_.rbegin(), calls_.rend(), [&](const Node* x) { delay(x); });
  }

  std::vector<const Node*> sorted() && {
    std::ranges::stable_sort(calls_, {}, [&](const Node* call) { return facts_.at(call).stage; });
    return std::move(calls_);
  }

 private:
  struct Facts {
    std::optional<NestPlace> place;
    int stage = 0;
  };

  // 1 if the user would end the operand's nest.
  int gap(const Node* operand, const Node* user) const {
    const std::optional<NestPlace>& from = facts_.at(operand).place;
    const std::optional<NestPlace>& to = facts_.at(user).place;
    if (!from || user->calls(Op::ListAdd)) return 0;
    return to && !from->reduces && to->shape == from->shape ? 0 : 1;
  }

  // As early as it can be.
  void add(const Node* call) {
    int& stage = facts_.emplace(call, Facts{place_in_nest(call)}).first->second.stage;
    for (const Node* operand : call->operands()) {
      if (facts_.contains(operand))
        stage = std::max(stage, facts_.at(operand).stage + gap(operand, call));
    }
    // An update is made in place only after the reads. An inner loop might not end on bad input.
    if (updated_operand(call)) stage = std::max(stage, last_reads_[memory_owner(call->operand(0))]);
    if (is_control(call)) stage = std::max(stage, last_);
    for (Node* operand : call->operands()) {
      int& last_read = last_reads_[memory_owner(operand)];
      last_read = std::max(last_read, stage);
    }
    last_ = std::max(last_, stage);
    calls_.push_back(call);
  }

  // A value that only later stages read would have to be stored. It is better computed there,
  // unless its own operands would then have to be stored in its place.
  void delay(const Node* call) {
    Facts& facts = facts_.at(call);
    if (!facts.place || facts.place->reduces) return;
    int latest = INT32_MAX;
    for (const Use& use : manager_.uses(call)) {
      if (!facts_.contains(use.user)) return;
      latest = std::min(latest, facts_.at(use.user).stage - gap(call, use.user));
    }
    if (latest != INT32_MAX && latest > facts.stage && reads_only_memory(call, call))
      facts.stage = latest;
  }

  // Whether it comes, by a chain that nothing else reads, from memory that no update is to change.
  bool reads_only_memory(const Node* node, const Node* delayed, int depth = 0) const {
    constexpr int kLongestChain = 64;
    if (depth > kLongestChain) return false;
    return std::ranges::all_of(node->operands(), [&](Node* operand) {
      const auto found = facts_.find(operand);
      if (found == facts_.end() || !found->second.place || gap(operand, node) == 1 ||
          found->second.stage < facts_.at(delayed).stage) {
        const auto updates_it = [](const Use& use) {
          return use.user && updated_operand(use.user);
        };
        return operand->is_constant() ||
               std::ranges::none_of(manager_.uses(memory_owner(operand)), updates_it);
      }
      return manager_.uses(operand).size() == 1 && reads_only_memory(operand, delayed, depth + 1);
    });
  }

  const Manager& manager_;
  std::vector<const Node*> calls_;
  std::unordered_map<const Node*, Facts> facts_;
  std::unordered_map<const Node*, int> last_reads_;  // Of each memory's owner.
  int last_ = 0;
};

}  // namespace

std::vector<const Node*> order_of_calls(const Manager& manager, const Graph* body) {
  if (manager.calls(body).size() > Frame::kMaxValues) throw NoCode("a long body");
  return Stages(manager, body).sorted();
}

}  // namespace anf::vm::loop
