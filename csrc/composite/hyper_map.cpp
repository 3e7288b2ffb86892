#include "composite/hyper_map.h"

#include <numeric>

#include "composite/map_trees.h"

namespace anf {
namespace {

struct Tuples {
  using Tree = Node*;

  const Builder& builder;
  const MetaGraph& function;

  Origin origin() const { return builder.origin; }
  static bool is_branch(Node* x) { return x->current()->type.is(Kind::Tuple); }
  static size_t length(Node* x) { return x->current()->type.elements().size(); }
  static bool matches(Node* model, Node* x) {
    return x->current()->type.is(Kind::Zero) || (is_branch(x) && length(x) == length(model));
  }
  static std::string describe(Node* x) { return x->current()->type.str(); }
  static std::vector<size_t> keys(Node* x) {
    std::vector<size_t> positions(length(x));
    std::iota(positions.begin(), positions.end(), 0);
    return positions;
  }
  Node* child(Node* x, size_t position) const { return builder.item(x, position); }
  Node* rebuild(Node*, Nodes children) const { return builder.tuple(std::move(children)); }
  Node* apply(const Nodes& leaves) const { return function.emit(builder, leaves); }
};

}  // namespace

Node* HyperMap::emit(const Builder& builder, NodeSpan arguments) const {
  return map_trees(Tuples{builder, *leaf_}, Nodes(arguments.begin(), arguments.end()));
}

}  // namespace anf
