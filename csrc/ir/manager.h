// Who uses what, among everything that a graph can reach.
#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace anf {

struct Use {
  Node* user;  // Null where the node is a graph's output.
  size_t position;
};

// A snapshot: build another after editing. Building it follows every replacement link, and leaves
// out whatever is no longer reachable. It does not look behind the root's own free variables.
class Manager {
 public:
  explicit Manager(Graph* root);

  // The root comes first, and a closure comes after the graphs whose variables it captures.
  const std::vector<Graph*>& graphs() const { return graphs_; }
  bool contains(const Graph* graph) const { return info_.contains(graph); }

  // The calls that a graph owns, in an order that they can run in. A call that mentions a closure
  // comes after what the closure captures.
  const Nodes& calls(const Graph* graph) const { return info_.at(graph).calls; }

  // Nodes of other graphs that a graph uses, itself or through the closures that it mentions.
  const Nodes& free_variables(const Graph* graph) const { return info_.at(graph).free; }

  // For a constant that names a graph, the uses of that graph. Other constants aren't tracked.
  std::span<const Use> uses(const Node* node) const;

  // Whether any reachable code mentions the root.
  bool root_is_recursive() const { return !info_.at(graphs_[0]).uses.empty(); }

  // The root, and the closures that depend on a call of it.
  std::vector<Graph*> scope() const;

 private:
  struct Info {
    Nodes calls;
    Nodes free;
    std::unordered_set<const Node*> is_free;
    std::vector<Graph*> mentioned_by;
    std::vector<Use> uses;
  };

  enum class State : uint8_t { New, Open, Done };

  // A node's uses lie together in `uses_`.
  struct Entry {
    uint32_t first = 0, count = 0;
    State state = State::New;  // While calls are sorted.
  };

  void discover(Graph* root);
  void group_uses(std::span<const std::pair<const Node*, Use>> found);
  void spread_free_variables();
  void sort_calls(Graph* graph);

  std::vector<Graph*> graphs_;
  std::unordered_map<const Graph*, Info> info_;
  ska::flat_hash_map<const Node*, Entry> entries_;
  std::vector<Use> uses_;
};

}  // namespace anf
