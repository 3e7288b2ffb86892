#include "pipeline/saving.h"

#include <algorithm>

#include "lower/banding.h"
#include "lower/formulas.h"
#include "lower/raw_work.h"
#include "ops/aliasing.h"
#include "pipeline/min_cut.h"

namespace anf {
namespace {

// What computing a value again costs, as a share of what saving it does.
constexpr int64_t kCheapShare = 32;
constexpr int64_t kExpensiveShare = 6;
constexpr int64_t kBandedShare = 4;

int64_t bytes(const Node* node) {
  constexpr double kMostBytes = 0x1p40;  // Keeps a product of hints from overflowing the cut.
  const TensorType* type = node->type.tensor();
  if (!type) return 1;
  auto total = static_cast<double>(c10::elementSize(type->dtype));
  for (const Size& size : type->sizes) total *= static_cast<double>(size.hint());
  return static_cast<int64_t>(std::min(total, kMostBytes));
}

class Chooser {
 public:
  Chooser(const Forward& forward, const SegmentCalls& segment, Graph* backward)
      : forward_(forward),
        manager_(backward),
        needed_(manager_.free_variables(backward)),
        own_(segment.calls.begin(), segment.calls.end()) {
    for (Node* node : needed_) note_read(node);
    for (Node* node : forward.controls->replay_inputs(needed_, forward.active)) {
      note_read(node);
      stored_.insert(memory_owner(node));
      needed_.push_back(node);
    }
    for (const Node* call : segment.calls) {
      // Eager's checkpoint keeps its inputs.
      if (call->origin.recompute == 0) continue;
      for (Node* operand : flat_operands(call)) eager_saves_.insert(memory_owner(operand));
    }
  }

  std::vector<Saving> run() {
    for (Node* node : needed_) cut_.add_edge(vertex(node) + 1, MinCut::kSink, MinCut::kUncuttable);
    for (size_t next = 0; next < nodes_.size(); ++next) connect(nodes_[next]);  // NOLINT: it grows
    const std::vector<bool> in_backward = cut_.solve();
    std::vector<Saving> saved;
    for (Node* node : nodes_) {
      if (in_backward[vertices_[node]] || !in_backward[vertices_[node] + 1]) continue;
      if (node->type.is(Kind::Tuple))
        throw Unsupported("a gradient that reads a list", node->origin);
      saved.push_back({node, needs_copy(node)});
    }
    return saved;
  }

 private:
  bool fuses(const Node* call) const {
    const auto space = forward_.tier == vm::Tier::Raw ? vm::region_space(call) : std::nullopt;
    return space && space->is_elementwise;
  }

  // A value can be computed again inside its reader's kernel only if that is a region, which reads
  // it directly, or a product that runs in bands. A test for equality, as amax's gradient makes,
  // must see forward's very bits.
  void note_read(Node* node) {
    const bool is_list = node->calls(Op::Tuple);
    for (Node* read : is_list ? flat_operands(node) : Nodes{node}) {
      eager_saves_.insert(memory_owner(read));
      if (is_list || aliased(read)) stored_.insert(memory_owner(read));
      for (const Use& use : manager_.uses(read)) {
        if (is_in_region(use.user)) continue;
        const bool is_banded = vm::suits_bands(read->type) && is_in_product(use.user);
        (is_banded ? multiplied_ : stored_).insert(memory_owner(read));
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
            (forward_.shared.contains(owner) && !eager_saves_.contains(owner)));
  }

  int64_t saving_cost(Node* node) const {
    const Node* owner = memory_owner(node);
    if (node->type.is(Kind::Tuple)) return MinCut::kUncuttable / 1024;
    const bool is_free = forward_.shared.contains(owner) && !needs_copy(node);
    // The 1 prefers a base to its view, and a value as it is to a copy.
    const int64_t cost = (is_free ? 0 : bytes(owner)) + (owner != node || needs_copy(node) ? 1 : 0);
    constexpr int64_t kReluctance = 1024;
    return forward_.transient.contains(node) ? cost * kReluctance : cost;
  }

  // Backward can be differentiated again only if what it computes has a history in this segment.
  std::optional<int64_t> computing_cost(const Node* node) const {
    if (node->calls(Op::Tuple)) return 0;
    if (!node->is_call() || node->pinned ||
        (forward_.active.contains(node) && !own_.contains(node)))
      return {};
    const Node* call = node->calls(Op::GetItem) ? node->operand(0) : node;
    if (!call->calls(Op::Aten) || call->primitive()->has_effect || call->pinned)
      return std::nullopt;
    if (view_call(node) || node->calls("full") || forward_.transient.contains(call)) return 0;
    if (stored_.contains(node) || !fuses(node)) return std::nullopt;
    const bool is_expensive = vm::find_formula(*node->primitive())->is_expensive;
    if (!multiplied_.contains(node)) {
      return 1 + bytes(node) / (is_expensive ? kExpensiveShare : kCheapShare);
    }
    return is_expensive ? std::nullopt : std::optional(1 + bytes(node) / kBandedShare);
  }

  // A node is two vertices: its computation, and then its value.
  int vertex(Node* node) {
    const auto [entry, is_new] = vertices_.try_emplace(node);
    if (is_new) {
      entry->second = cut_.add_vertex();
      cut_.add_edge(entry->second, cut_.add_vertex(), saving_cost(node));
      nodes_.push_back(node);
    }
    return entry->second;
  }

  void connect(Node* node) {
    const std::optional<int64_t> cost = computing_cost(node);
    const int computation = vertex(node);
    cut_.add_edge(MinCut::kSource, computation, cost.value_or(MinCut::kUncuttable));
    if (!cost) return;
    for (Node* operand : node->operands()) {
      if (!operand->is_constant())
        cut_.add_edge(vertex(operand) + 1, computation, MinCut::kUncuttable);
    }
  }

  const Forward& forward_;
  Manager manager_;
  Nodes needed_;
  NodeSet own_;
  NodeSet eager_saves_;  // As the owners of their memory.
  NodeSet stored_;       // Backward needs these in memory.
  NodeSet multiplied_;   // And these only a band at a time.
  MinCut cut_;
  Nodes nodes_;
  std::unordered_map<const Node*, int> vertices_;
};

}  // namespace

std::vector<Saving> choose_saved(const Forward& forward, const SegmentCalls& segment,
                                 Graph* backward) {
  return Chooser(forward, segment, backward).run();
}

}  // namespace anf
