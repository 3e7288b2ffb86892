// What the stages after optimisation need to know about a forward graph.
#pragma once

#include <unordered_set>

#include "ir/manager.h"
#include "lower/lower.h"
#include "opt/functionalize.h"
#include "pipeline/controls.h"

namespace anf {

struct Forward {
  // `graph` is optimised, and returns the user's results, then the final value of each written
  // input. With `has_flags`, a flag for each of those follows: see pipeline/history_flags.h.
  Forward(Graph* graph, const std::vector<bool>& requires_grad, std::vector<WrittenInput> written,
          vm::Tier tier, bool has_flags);

  Graph* graph;
  std::shared_ptr<const Controls> controls;
  vm::Tier tier;
  Nodes calls;  // In schedule order, with a read of every result of a call that has several.
  Nodes results;
  Node* token;
  std::vector<Symbol> symbols;
  std::vector<WrittenInput> written;
  Nodes finals;   // One for each written input.
  NodeMap flags;  // Of the results and finals that need a gradient on only some paths.

  NodeSet active;       // Those that eager would give requires_grad.
  NodeSet shared;       // The owners of memory that the user can write to after the call.
  NodeSet overwritten;  // The parameters that the call itself writes to.
  NodeSet transient;    // In checkpointed code, which the user asked to have recomputed.
};

// A call's operands, with each list replaced by its elements. Those that `keep` rejects are left
// out.
template <typename Keep>
Nodes flat_operands(const Node* call, Keep keep) {
  Nodes flat;
  for (size_t i = 0; i < call->operands().size(); ++i) {
    if (!keep(i)) continue;
    const Node* operand = call->operand(i);
    const bool is_list = operand->calls(Op::Tuple);
    for (Node* node : is_list ? operand->operands() : call->operands().subspan(i, 1)) {
      if (!node->is_constant()) flat.push_back(node);
    }
  }
  return flat;
}

inline Nodes flat_operands(const Node* call) {
  return flat_operands(call, [](size_t) { return true; });
}

}  // namespace anf
