// HyperMap's walk, for any kind of tree: the IR's tuples, or Python's containers.
#pragma once

#include <algorithm>

#include "ir/graph.h"

namespace anf {

inline constexpr int kMaxTreeDepth = 500;

// `Forest` says what a `Tree` is made of, and applies the function to leaves.
template <typename Forest, typename Tree = typename Forest::Tree>
Tree map_trees(const Forest& forest, const std::vector<Tree>& trees, int depth = 0) {
  const auto model =
      std::ranges::find_if(trees, [&](const Tree& x) { return forest.is_branch(x); });
  if (model == trees.end()) return forest.apply(trees);
  if (depth > kMaxTreeDepth) {
    throw TypeError("HyperMap takes trees up to " + std::to_string(kMaxTreeDepth) + " deep",
                    forest.origin());
  }
  for (const Tree& tree : trees) {
    if (forest.matches(*model, tree)) continue;
    throw TypeError("HyperMap needs equal structures, but got " + forest.describe(*model) +
                        " and " + forest.describe(tree),
                    forest.origin());
  }
  std::vector<Tree> results;
  for (const auto& key : forest.keys(*model)) {
    std::vector<Tree> children;
    for (const Tree& tree : trees) children.push_back(forest.child(tree, key));
    results.push_back(map_trees(forest, children, depth + 1));
  }
  return forest.rebuild(*model, std::move(results));
}

}  // namespace anf
