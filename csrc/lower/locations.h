// Views whose place in memory is known need no instruction: kernels read their base.
#pragma once

#include "ir/graph.h"

namespace anf::vm {

// A tensor with a known layout in memory that our kernels can read. It may be a gradient that is
// absent at run time and, if it has symbols, it may turn out to be empty.
bool is_addressable(const Type& type);

struct Location {
  Node* base;
  Size offset;  // In elements.
};

class Locations {
 public:
  // Finds the views among `calls`, which are the graph's own and in schedule order.
  Locations(const Graph* graph, NodeSpan calls);

  Location of(Node* node) const {
    const auto found = views_.find(node);
    return found == views_.end() ? Location{node, 0} : found->second;
  }
  bool is_view(const Node* node) const { return views_.contains(node); }

  // after(x, y) only orders the schedule, and is x. A captured one has a register of its own.
  Node* local(Node* node) const;
  // As `of`, with a base that has a register.
  Location stored(Node* node) const;

 private:
  const Graph* graph_;
  std::unordered_map<const Node*, Location> views_;
};

}  // namespace anf::vm
