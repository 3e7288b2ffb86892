// The backward of one autograd node.
//
// Its saved intermediates are hidden outputs of the node. Under create_graph they get that history,
// so the next order's gradient flows back into this segment, as it does through a saved result in
// eager. Only branches, loops and recursions are replayed: see pipeline/controls.h.
#pragma once

#include <map>

#include "pipeline/autograd_layout.h"

namespace anf {

class Segment {
 public:
  struct Saved {
    // A list has no place for a history, so under create_graph it is computed again.
    enum class History : uint8_t { None, Input, Output, Replayed };

    const Node* original;
    Node* value;  // What forward returns for it: the same node, or a copy.
    History history = History::None;
    size_t edge = 0;          // Among the inputs or the outputs.
    bool may_change = false;  // Before backward, with no error in eager.
    bool is_copy_cheap = false;
  };

  // Adds to forward's graph what the segment needs from it.
  Segment(const Forward& forward, SegmentCalls calls);

  const std::string& name() const { return name_; }
  const Nodes& inputs() const { return calls_.inputs; }
  // The first visible_outputs() are seen by the user or by other segments.
  const Nodes& outputs() const { return calls_.outputs; }
  size_t visible_outputs() const { return visible_outputs_; }
  const std::vector<Saved>& saved() const { return saved_; }
  // Whether every gradient comes from a rule.
  bool is_covered() const { return is_covered_; }

  // (saved..., the douts that aren't Zero...) -> a gradient or zero for each input. Forward's
  // module is only read, so threads may do this at once.
  Graph* backward(std::span<const Type> douts, const std::vector<bool>& wanted, Module& into,
                  bool create_graph = false) const;

  // What the rules give, before it is optimised. It reads forward's nodes as free variables.
  Graph* apply_rules(std::span<const Type> douts, const std::vector<bool>& wanted,
                     Module& into) const;

  // For the usual call: a dout for each visible output.
  std::vector<Type> usual_douts() const;

 private:
  Graph* pull(std::span<const Type> douts, const std::vector<bool>& wanted, Module& into) const;
  void read_sizes_from_forward(Graph* graph) const;
  void add_size(Node* tensor, int64_t dim);
  void close(Graph* graph, bool replays) const;

  std::string name_;
  std::shared_ptr<const Controls> controls_;
  SegmentCalls calls_;
  size_t visible_outputs_;
  std::vector<Saved> saved_;
  std::map<std::pair<uint64_t, int64_t>, Node*> sizes_;  // By the tensor's id and the dimension.
  bool is_covered_ = true;
};

}  // namespace anf
