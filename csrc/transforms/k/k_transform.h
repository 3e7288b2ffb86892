// The K-transform: reverse-mode differentiation, as a rewriting of the program.
//
//   K(f)(x...) = (f(x...), bprop)        bprop(dout) = (env, dx...)
//
// A bprop is a closure: some code, and the forward values that the code reads, its residuals. The
// env holds the gradients of what f itself captures. K builds the code while it compiles, so only
// the residuals exist at run time. It has a case for each kind of callee.
//
// A primitive. The code is the registry's rule, applied in place to forward's own nodes:
//
//   y = mul(a, b)                  da = mul(dy, b), db = mul(dy, a)
//
// A known graph, which `invoke`, `branch` or `loop` calls. K_f is f with one more result, a list of
// residuals, and back_f is the code. A loop appends to one list, which its backward reads from the
// end. body.h builds the pair.
//
//   y, r = loop(K_f, x)            dx = loop(back_f, dy, r)
//
// If the call is marked `recompute`, both halves go to backward. See checkpoint.cpp.
//
// A value. A closure is the number of its code, with its captures. `switch_layer` calls the graph
// of that number, which reads the captures from the closure. So the same number chooses the bprop,
// and the closure's gradient is an env, from which each capture takes its own.
//
//   c = closure(i, w)              dw = env_get(dc, 1)
//   y, r = switch_layer(env_get(c, 0), K_f, K_g, c, x)
//                                  dc, dx = switch_layer(env_get(c, 0), back_f, back_g, dy, r)
//
// All of this is ordinary IR, and each primitive in it has a rule, so K applies to its own output.
#pragma once

#include <map>

#include "transforms/k/activity.h"
#include "transforms/k/adjoint.h"

namespace anf {

// A value to differentiate, with the gradient that it starts from.
struct Seed {
  Node* value;
  Node* dout;
};

// Whether it is a loop or a recursion that backward runs again. In a branch, the mark is on each
// call.
bool is_checkpointed(const Node* call);

class KTransform {
 public:
  // The forward half. Makes each call of graphs that a gradient passes through return its residuals
  // too. Bodies must be lifted.
  void add_residuals(NodeSpan calls, const NodeSet& active);
  bool has_residuals(const Node* call) const { return calls_.contains(call); }
  // The arguments of such a call that eager saves, on any path on which each loop makes a trip.
  Nodes saved_by_rules(const Node* call) const;

  // The backward half: the gradients of `wrt`, built where `builder` stands. `calls` are those to
  // differentiate, in the order that they run.
  Nodes pull_back(const Builder& builder, NodeSpan calls, std::span<const Seed> seeds,
                  NodeSpan wrt) const;

 private:
  // K of a call's bodies, for one choice of active arguments.
  struct Callee {
    std::vector<bool> is_active;  // For each argument.
    std::vector<bool> is_read;    // Whether backward reads each argument.
    std::vector<Graph*> forward;
    std::vector<Graph*> backward;
    std::vector<bool> is_saved;  // Whether a rule of every body reads each argument.
  };

  struct Checkpoint {
    Graph* backward;
    std::vector<bool> is_active;  // For each argument.
    std::vector<bool> is_read;
    bool repeats_draws;  // The call's last result is then their list.
  };

  const Callee& transform_bodies(const Node* call, std::vector<bool> is_active);
  void pull_back_graphs(const Builder& builder, const Node* call, Node* out, Node* dout,
                        Adjoints& adjoints) const;
  Checkpoint transform_checkpoint(Node* call, std::vector<bool> is_active);
  void pull_back_checkpoint(const Builder& builder, const Node* call, Node* out, Node* dout,
                            Adjoints& adjoints) const;

  std::map<std::pair<const Graph*, std::vector<bool>>, Callee> callees_;
  std::unordered_map<const Node*, const Callee*> calls_;
  std::unordered_map<const Node*, Checkpoint> checkpoints_;
};

}  // namespace anf
