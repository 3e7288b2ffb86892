// K of `invoke`, `branch` and `loop`, with a tape in place of closures.
//
// The bprop of a known graph is known too, so only what it would capture needs to exist at run
// time. A taped body returns that as one more result: a list, to which a loop appends on every
// trip. Its backward is a control call of the same kind, which reads the list and takes the running
// sums of the arguments' gradients, so as to add to them in place. Both are ordinary IR, and lists
// have rules, so both can be taped again.
#pragma once

#include <map>
#include <unordered_set>

#include "transforms/k/adjoint.h"

namespace anf {

class Tapes {
 public:
  // Makes each control call that a gradient passes through return a tape. Bodies must be lifted.
  void record(NodeSpan calls, const NodeSet& active);

  bool has(const Node* call) const { return calls_.contains(call); }

  // Credits the arguments of a recorded call. `out` and `dout` are its results and their gradients.
  void pull_back(const Builder& builder, const Node* call, Node* out, Node* dout,
                 Adjoints& adjoints) const;

 private:
  // The taped form of a call's bodies, for one choice of active arguments.
  struct Taped {
    std::vector<bool> is_active;  // For each argument.
    std::vector<bool> is_read;    // Whether backward reads each argument.
    std::vector<Graph*> forward;
    std::vector<Graph*> backward;
  };

  const Taped& tape(const Node* call, std::vector<bool> is_active);

  std::map<std::pair<const Graph*, std::vector<bool>>, Taped> bodies_;
  std::unordered_map<const Node*, const Taped*> calls_;
};

}  // namespace anf
