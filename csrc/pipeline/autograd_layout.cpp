#include "pipeline/autograd_layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include "ops/aliasing.h"
#include "ops/infer.h"
#include "ops/shapes.h"
#include "transforms/rules/registry.h"

namespace anf {
namespace {

// Sets of results, each with a number. 0 is the empty set.
class ResultSets {
 public:
  ResultSets() { intern({}); }

  int single(int result) { return intern({result}); }
  size_t size(int set) const { return sets_[set]->size(); }

  int unite(int a, int b) {
    if (a == b || a == 0 || b == 0) return std::max(a, b);
    std::vector<int> both;
    std::ranges::set_union(*sets_[a], *sets_[b], std::back_inserter(both));
    return intern(std::move(both));
  }

 private:
  int intern(std::vector<int> set) {
    const auto [entry, is_new] =
        numbers_.try_emplace(std::move(set), static_cast<int>(sets_.size()));
    if (is_new) sets_.push_back(&entry->first);
    return entry->second;
  }

  std::map<std::vector<int>, int> numbers_;
  std::vector<const std::vector<int>*> sets_;
};

class Planner {
 public:
  Planner(const Forward& forward, AutogradLayout& layout) : forward_(forward), layout_(layout) {
    for (size_t i = 0; i < forward.finals.size(); ++i) finals_[forward.finals[i]] = i;
  }

  void run() {
    find_views();
    find_reach();
    group();
    order_steps();
  }

 private:
  bool is_active(const Node* node) const { return forward_.active.contains(node); }

  // A write under no_grad leaves its input the edge that it had.
  bool is_differentiable_write(Node* final) const {
    const size_t position = forward_.written[finals_.at(final)].position;
    return is_active(final) && history_of(final) != forward_.graph->parameters[position];
  }

  // What PyTorch can take this node from, as a view. A list of views counts as one.
  Node* view_parent(const Node* node) const {
    if (finals_.contains(node)) return nullptr;
    if (node->calls(Op::Attach)) return is_active(node) ? nullptr : node->operand(0);
    if (!view_call(node)) return nullptr;
    if (node->calls(Family::Reshape)) {
      const auto views = infer_views(*node->primitive(), types_of(node->operands()));
      if (views && views->front().copies) return nullptr;
    }
    return node->operand(0);
  }

  Node* view_root(Node* node) const {
    while (Node* parent = view_parent(node)) node = parent;
    return node;
  }

  // A view is taken again if the user can also reach its memory some other way.
  void find_views() {
    std::unordered_map<const Node*, NodeSet> results_by_root;
    for (Node* result : forward_.results) results_by_root[view_root(result)].insert(result);
    for (Node* result : forward_.results) {
      Node* root = view_root(result);
      const bool is_input = root->is_parameter() || finals_.contains(root);
      for (const Node* above = root; !is_input && above; above = aliased(above)) {
        if (finals_.contains(above)) {
          throw Unsupported("a result that shares a written input's memory, but not its history",
                            result->origin);
        }
      }
      if (!is_input && results_by_root[root].size() == 1) root = result;
      for (Node* view = result; view != root; view = view_parent(view)) views_.insert(view);
      if (!is_input) expose(root, result);
    }
    for (Node* final : forward_.finals) {
      if (is_differentiable_write(final)) expose(final, final);
    }
  }

  // The user sees `tensor` as `shown`, which may be a view of it.
  void expose(const Node* tensor, const Node* shown) {
    if (const auto flag = forward_.flags.find(shown); flag != forward_.flags.end())
      layout_.flags[tensor] = flag->second;
    if (!is_active(tensor) || !exposed_.insert(tensor).second) return;
    reach_[tensor] = sets_.single(static_cast<int>(exposed_.size()));
  }

  // A rule's saved tensors get an edge too, which its own gradient will need.
  Nodes gradient_operands(const Node* call) const {
    Nodes operands = flat_operands(call, [&](size_t i) {
      return Registry::instance().carries(call, i) || (call->calls(Op::WithRule) && i == 3);
    });
    std::erase_if(operands, [&](const Node* operand) { return !is_active(operand); });
    return operands;
  }

  bool is_plain_write(Node* node) const {
    return finals_.contains(node) && !is_differentiable_write(node);
  }

  // An edge between autograd nodes holds a tensor, so whatever reads a list joins its maker.
  void find_reach() {
    for (bool has_grown = true; std::exchange(has_grown, false);) {
      spread_reach();
      for (const Node* call : forward_.calls) {
        for (const Node* list : gradient_operands(call)) {
          if (!list->type.is(Kind::List) || reach_[call] == 0) continue;
          // A union, or a call that reads two lists would swap between their sets for ever.
          const int maker = reach_[list->calls(Op::GetItem) ? list->operand(0) : list];
          const int reach = sets_.unite(reach_[call], maker);
          has_grown |= std::exchange(reach_[call], reach) != reach;
        }
      }
    }
  }

  void spread_reach() {
    for (Node* call : std::views::reverse(forward_.calls)) {
      const int reach = reach_[call];
      if (reach == 0 || is_plain_write(call)) continue;
      for (const Node* operand : gradient_operands(call))
        reach_[operand] = sets_.unite(reach_[operand], reach);
    }
  }

  void group() {
    std::unordered_map<int, size_t> numbers;
    for (Node* call : forward_.calls) {
      if (views_.contains(call) || is_plain_write(call)) continue;
      // The results of one call stay together.
      if (call->calls(Op::GetItem) && segment_of_.contains(call->operand(0))) {
        add(segment_of_[call->operand(0)], call);
      } else if (reach_[call] != 0) {
        const auto [entry, is_new] = numbers.try_emplace(reach_[call], layout_.segments.size());
        if (is_new) {
          layout_.segments.emplace_back();
          known_.emplace_back();
          set_sizes_.push_back(sets_.size(reach_[call]));
        }
        add(entry->second, call);
      }
    }
  }

  void add_call(size_t index, Node* call) {
    SegmentCalls& segment = layout_.segments[index];
    for (Node* operand : call->operands()) {
      if (operand->calls(Op::Tuple) && known_[index].insert(operand).second)
        segment.calls.push_back(operand);
    }
    segment.calls.push_back(call);
    known_[index].insert(call);
  }

  void add(size_t index, Node* call) {
    SegmentCalls& segment = layout_.segments[index];
    for (Node* operand : gradient_operands(call)) add_inner_view(index, operand);
    add_call(index, call);
    segment_of_[call] = index;
    if (exposed_.contains(call)) make_output(call);
    for (Node* operand : gradient_operands(call)) {
      if (!known_[index].insert(operand).second) continue;
      segment.inputs.push_back(operand);
      if (segment_of_.contains(operand)) make_output(operand);
    }
  }

  // A list may put a result in one segment with a call that reads a view of it. That view is taken
  // again only after the segment, so it can't be an input. The segment differentiates it too.
  void add_inner_view(size_t index, Node* view) {
    if (!views_.contains(view) || known_[index].contains(view)) return;
    const Node* root = view;
    while (views_.contains(root)) root = view_parent(root);
    const auto found = segment_of_.find(root);
    if (found == segment_of_.end() || found->second != index) return;
    add_inner_view(index, view_parent(view));
    add_call(index, view);
  }

  void make_output(Node* tensor) {
    if (outputs_.insert(tensor).second)
      layout_.segments[segment_of_[tensor]].outputs.push_back(tensor);
  }

  // A segment reaches fewer results than any that it depends on. Views and writes follow the
  // segment of their root.
  void order_steps() {
    using Sort = AutogradStep::Sort;
    constexpr size_t kNoSegment = SIZE_MAX;
    std::unordered_map<size_t, std::vector<AutogradStep>> followers;
    const auto follow = [&](const Node* root, const AutogradStep& step) {
      const auto found = segment_of_.find(root);
      followers[found == segment_of_.end() ? kNoSegment : found->second].push_back(step);
    };
    for (size_t i = 0; i < forward_.finals.size(); ++i) {
      Node* final = forward_.finals[i];
      follow(final, {Sort::Write, i, final, is_differentiable_write(final)});
    }
    for (Node* call : forward_.calls) {
      if (views_.contains(call)) follow(view_root(call), {Sort::View, 0, call});
    }
    std::vector<size_t> order(layout_.segments.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](size_t index) { return set_sizes_[index]; });
    layout_.steps = followers[kNoSegment];
    for (size_t index : order) {
      layout_.steps.push_back({Sort::Segment, index});
      std::ranges::copy(followers[index], std::back_inserter(layout_.steps));
    }
  }

  const Forward& forward_;
  AutogradLayout& layout_;
  std::unordered_map<const Node*, size_t> finals_;
  NodeSet views_;
  NodeSet exposed_;
  NodeSet outputs_;
  ResultSets sets_;
  std::unordered_map<const Node*, int> reach_;
  std::unordered_map<const Node*, size_t> segment_of_;
  std::vector<NodeSet> known_;  // For each segment, its calls and inputs.
  std::vector<size_t> set_sizes_;
};

}  // namespace

AutogradLayout::AutogradLayout(const Forward& forward) { Planner(forward, *this).run(); }

}  // namespace anf
