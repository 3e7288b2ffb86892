// HyperMap(f)((a, (b, c)), (x, (y, z))) = (f(a, x), (f(b, y), f(c, z)))
#pragma once

#include "composite/meta_graph.h"

namespace anf {

// A symbolic zero stands for any structure. Other unequal structures are a TypeError.
class HyperMap : public MetaGraph {
 public:
  explicit HyperMap(std::shared_ptr<const MetaGraph> leaf) : leaf_(std::move(leaf)) {}

  Node* emit(const Builder& builder, NodeSpan arguments) const override;
  std::string name() const override { return "hyper_map." + leaf_->name(); }

 private:
  std::shared_ptr<const MetaGraph> leaf_;
};

}  // namespace anf
