// Views whose place in memory is known need no instruction: kernels read their base.
#pragma once

#include "ir/graph.h"

namespace anf::vm {

// A tensor with a known layout in memory that our kernels can read. It may be a gradient that is
// absent at run time.
bool is_addressable(const Type& type);

struct Location {
  Node* base;
  int64_t offset;  // In elements.
};

class Locations {
 public:
  Locations() = default;
  // `calls` are in schedule order.
  explicit Locations(NodeSpan calls);

  Location of(Node* node) const {
    const auto found = views_.find(node);
    return found == views_.end() ? Location{node, 0} : found->second;
  }
  bool is_view(const Node* node) const { return views_.contains(node); }

 private:
  std::unordered_map<const Node*, Location> views_;
};

}  // namespace anf::vm
