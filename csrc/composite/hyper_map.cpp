#include "composite/hyper_map.h"

#include <algorithm>

namespace anf {
namespace {

// Recurses only as deep as the tuples' types nest.
Node* map(const Builder& builder, Node* function, NodeSpan trees) {
  const auto model = std::ranges::find(trees, Kind::Tuple,
                                       [](Node* tree) { return tree->current()->type.kind(); });
  if (model == trees.end()) return apply_now(builder, function, {trees.begin(), trees.end()});

  const Type structure = (*model)->current()->type;
  for (Node* tree : trees) {
    const Type& type = tree->current()->type;
    if (type.is(Kind::Zero)) continue;
    if (!type.is(Kind::Tuple) || type.elements().size() != structure.elements().size()) {
      throw TypeError(
          "HyperMap needs equal structures, but got " + structure.str() + " and " + type.str(),
          builder.origin);
    }
  }
  Nodes results;
  for (size_t i = 0; i < structure.elements().size(); ++i) {
    Nodes branches;
    for (Node* tree : trees) branches.push_back(builder.item(tree, i));
    results.push_back(map(builder, function, branches));
  }
  return builder.tuple(std::move(results));
}

}  // namespace

Node* HyperMap::emit(const Builder& builder, NodeSpan arguments) const {
  if (leaf_) return map(builder, builder.constant(Value(leaf_)), arguments);
  if (arguments.empty()) throw TypeError("HyperMap needs a function to map", builder.origin);
  return map(builder, arguments[0], arguments.subspan(1));
}

}  // namespace anf
