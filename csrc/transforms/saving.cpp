#include "transforms/saving.h"

#include <algorithm>

#include "transforms/min_cut.h"

namespace anf {
namespace {

// A node is two vertices: its computation, and then its value. Cutting the edge between them saves
// the value, and cutting the edge from the source to the first computes it again.
class Network {
 public:
  explicit Network(const SavingCosts& costs) : costs_(costs) {}

  Nodes solve(NodeSpan needed) {
    for (Node* node : needed) cut_.add_edge(vertex(node) + 1, MinCut::kSink, MinCut::kUncuttable);
    for (size_t next = 0; next < nodes_.size(); ++next) connect(nodes_[next]);  // NOLINT: it grows
    const std::vector<bool> in_backward = cut_.solve();
    std::erase_if(nodes_, [&](const Node* node) {
      return in_backward[vertices_[node]] || !in_backward[vertices_[node] + 1];
    });
    return nodes_;
  }

 private:
  int vertex(Node* node) {
    const auto [entry, is_new] = vertices_.try_emplace(node);
    if (is_new) {
      entry->second = cut_.add_vertex();
      cut_.add_edge(entry->second, cut_.add_vertex(), costs_.of_saving(node));
      nodes_.push_back(node);
    }
    return entry->second;
  }

  void connect(Node* node) {
    const std::optional<int64_t> cost = costs_.of_computing(node);
    const int computation = vertex(node);
    cut_.add_edge(MinCut::kSource, computation, cost.value_or(MinCut::kUncuttable));
    for (size_t i = 0; cost && i < node->operands().size(); ++i) {
      if (node->operand(i)->is_constant()) continue;
      cut_.add_edge(vertex(node->operand(i)) + 1, computation, MinCut::kUncuttable);
    }
  }

  const SavingCosts& costs_;
  MinCut cut_;
  Nodes nodes_;
  std::unordered_map<const Node*, int> vertices_;
};

}  // namespace

int64_t bytes_of(const Node* node) {
  constexpr double kMostBytes = 0x1p38;  // Keeps a product of guesses from overflowing the cut.
  const TensorType* type = node->type.tensor();
  if (!type) return 1;
  auto total = static_cast<double>(c10::elementSize(type->dtype));
  for (const Size& size : type->sizes) total *= static_cast<double>(size.hint());
  return static_cast<int64_t>(std::min(total, kMostBytes));
}

Nodes choose_saved(NodeSpan needed, const SavingCosts& costs) {
  return Network(costs).solve(needed);
}

}  // namespace anf
