// Reads the code round nested gradients as differential operators.
//
// A program takes whole gradients, picks columns out of them and adds those up. Following one
// column back through that code gives operators on tensors that are no gradients themselves:
//
//   grad(grad(u, x)[:, 0], x)[:, 0] - 2 * grad(u, x)[:, 1]   =>   (∂0∂0 - 2 ∂1) u
//
// So the columns that nothing reads are never asked for, and a sum is asked for as one.
#pragma once

#include <set>

#include "transforms/taylor/operator.h"
#include "transforms/taylor/rows.h"

namespace anf::taylor {

// The columns of the sources, numbered one after another.
struct Coordinates {
  explicit Coordinates(Nodes sources);

  size_t source_of(int coordinate) const;
  int count(size_t source) const { return starts[source + 1] - starts[source]; }

  Nodes sources;
  std::vector<int> starts;  // Of each source, and then the end.
  Size rows;
};

// An operator on a vector with one element for each row. If the operator is the identity, the base
// may instead be a number, or a vector of one element.
struct Applied {
  Node* base;
  Operator op;
  bool is_detached = false;  // As a gradient is without create_graph.

  bool operator==(const Applied&) const = default;
};

using Form = std::vector<Applied>;  // Their sum.

class Columns {
 public:
  Columns(Algebra& algebra, Rows& rows, const Coordinates& coordinates, NodeSpan calls);

  // What is asked of a node. A value can't be traced back through a tensor that the user holds,
  // since a gradient with respect to that tensor must find it on the way.
  enum class Use : uint8_t { Value, Derivative };

  // Whether the node is a gradient, or a single column that is made from some.
  bool has_forms(Node* node, Use use);

  // `op` is the identity, or has no constant term.
  Form form_of(Node* node, int64_t column, const Operator& op);

 private:
  // An operator on one column of a tensor.
  struct Part {
    Node* node;
    int64_t column;
    Operator op;
    bool is_detached = false;
  };

  // What has been seen on the way back from one column.
  struct Trail {
    using Visits = std::set<std::tuple<const Node*, Monomial, bool>>;

    Visits visited;
    std::vector<Part> pieces;  // Of each concatenation, whether it was read or passed over.
    std::set<std::tuple<const Node*, std::set<Monomial>, bool>> noted;
    int64_t steps = 0;
  };

  std::set<Monomial> kinds_in(const Part& part);
  std::vector<Part> trace(const Node* root, std::vector<Part> todo, Trail& trail);
  void check_pieces(const Node* root, Trail& trail);
  bool is_gradient(const Node* node) const;
  bool is_traced(Node* node, Use use);
  std::vector<Part> parts_of(const Part& whole);
  std::vector<Part> parts_of_gradient(const Part& whole);
  Node* column_node(Node* node, int64_t column);

  Algebra& algebra_;
  Rows& rows_;
  const Coordinates& coordinates_;
  std::array<std::unordered_map<const Node*, bool>, 2> is_traced_;  // For each Use.
};

}  // namespace anf::taylor
