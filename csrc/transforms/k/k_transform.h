// K(f)(args...) = (f(args...), bprop), where bprop(dout) = (env, dargs...).
//
// The env holds the sensitivities of what f captures. K's result is ordinary IR, so K applies to
// it again.
#pragma once

#include "ops/builder.h"

namespace anf {

// Holds the working tables and caches of some transforms. It must not outlive any other edit of
// the graphs that it has seen.
class KTransform {
 public:
  explicit KTransform(Module& module) : module_(module) {}

  // `function` must be typed. Of the variables that it captures, only `weights` get a sensitivity.
  Graph* transform(Graph* function, NodeSpan weights = {});

  // Reads a captured variable's sensitivity from an env.
  Node* read_env(const Builder& builder, Node* env, const Node* variable);

 private:
  class Run;

  Node* key(const Node* variable);
  Graph* bprop_to_k(const Node* call, const std::vector<bool>& needs);

  Module& module_;
  std::unordered_map<const Graph*, Graph*> closed_;  // K of graphs that capture nothing.
  std::unordered_map<Type, Graph*, Hash> primitives_;
  std::unordered_map<const Node*, int64_t> keys_;
};

}  // namespace anf
