// Turns calls on one sample into calls on a batch, within one graph.
#pragma once

#include <map>

#include "ops/control.h"
#include "ops/expr.h"

namespace anf::vmap {

// What stands for one of the sample's values. If that varies from sample to sample, a tensor has
// gained a first dimension, a number has become a vector, and a tuple has been taken apart.
struct Batched {
  Node* node = nullptr;  // Null if there are parts.
  Type type;             // For one sample.
  bool varies = false;
  std::vector<Batched> parts;
};

inline Batched shared(Node* node) { return {node, node->type}; }

// How a list that varies is held.
enum class ListForm : uint8_t {
  OfBatches,      // One list. Each tensor in it is a batch, and each number is shared.
  ForEachSample,  // A list of the samples' own lists, which only a loop over them can read.
};

// Thrown where the samples' lists may differ in more than their tensors' values.
class ListsDiffer : public std::exception {};

// What all the graphs of one vmap have in common.
struct Level {
  ListForm lists;
  // The recursive functions that have been transformed, by which arguments vary.
  std::map<std::pair<const Graph*, std::vector<bool>>, Graph*> recursions;
};

class Batcher {
 public:
  Batcher(Graph* graph, Node* size, Level& level, const Origin& origin = {})
      : builder(graph, origin), level(level), size_(size) {}
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;

  // One for a new graph, which may capture this one's nodes.
  Batcher nested(const std::string& name) const;

  Expr size() const { return {builder, size_}; }  // The number of samples.
  Expr expr(Node* node) const { return {builder, node}; }

  Batched of(Node* original) const;
  void set(const Node* original, Batched value) { values_[original] = std::move(value); }
  bool is_reached(const Node* call) const;  // Whether any operand varies.

  Batched transform(const Node* call);
  // Transforms a whole graph's calls into this one, and gives its results.
  std::vector<Batched> apply(Graph* body, std::span<const Batched> arguments);

  // One node that holds the value for every sample, even if they share it, and the way back.
  Node* packed(const Batched& value) const;
  Batched unpacked(Node* node, const Type& sample) const;
  Type packed_type(const Type& sample) const;

  // The same, for a place such as a parameter that has been decided to vary or not.
  Node* passed(const Batched& value, bool varies) const;
  Batched received(Node* node, const Type& sample, bool varies) const;
  Batched add_parameter(const Type& sample, bool varies) const;

  Batched item(const Batched& tuple, size_t index) const;
  Batched tuple(std::vector<Batched> parts) const;

  // Has the token that follows `call` wait for this node.
  void set_effect(const Node* call, Node* effect) { effects_[call] = effect; }

  Builder builder;
  Level& level;

 private:
  std::optional<Batched> through_structure(const Node* call, std::span<const Batched> operands);
  std::optional<Batched> through_list(const Node* call, std::span<const Batched> operands) const;
  Batched through_rule(const Node* call, std::span<const Batched> operands) const;
  Node* as_entry(const Batched& value) const;
  Batched from_entry(Node* node, const Type& sample) const;

  Node* size_;
  std::unordered_map<const Node*, Batched> values_;
  NodeMap effects_;
};

// Whether samples can differ in a value of this type.
bool can_vary(const Type& type);
bool holds(const Type& type, Kind kind);  // Itself, or in a tuple.
DType dtype_for(const Type& number);

// A branch, loop or recursion on whole batches, if that can be had. In control.cpp.
std::optional<Batched> batch_control(Batcher& batcher, const Node* call,
                                     std::span<const Batched> operands);

// A loop that makes the call once for each sample, which works for any call. In each_sample.cpp.
Batched for_each_sample(Batcher& batcher, const Node* call, std::span<const Batched> operands);

}  // namespace anf::vmap
