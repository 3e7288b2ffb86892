// The order of the passes.
#include <array>

#include "ir/manager.h"
#include "opt/passes.h"
#include "opt/rewrite.h"

namespace anf {

void optimize(Graph* root) {
  static constexpr std::array<Rewrite, 6> kRules = {inline_calls, fold_branches, remove_tuples,
                                                    remove_envs,  remove_zeros,  simplify_algebra};
  const auto rules = std::span(kRules).first(is_optimizing ? kRules.size() : kRules.size() - 1);
  bool types_are_fresh = false;
  while (true) {
    const bool rewrote = rewrite(root, rules);
    if (merge_common(root) || rewrote) {
      types_are_fresh = false;
      continue;
    }
    // The driver keeps one graph's types up to date, but can't see through calls.
    if (types_are_fresh || Manager(root).graphs().size() == 1) return;
    remove_dead_parameters(root);
    prune_control(root);
    infer_types(root);
    types_are_fresh = true;
  }
}

void finalize(Graph* root) {
  static constexpr std::array<Rewrite, 6> kRules = {erase_gradient_marks, remove_tuples,
                                                    remove_zeros,         write_parts_in_place,
                                                    add_parts_in_place,   split_reductions};
  const Manager manager(root);
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      call->pinned = false;
      if (call->calls(Op::Bind) && call->operand(0)->calls(Op::Aten))
        call->operand(0)->pinned = true;
    }
  }
  rewrite(root, std::span(kRules).first(is_optimizing ? kRules.size() : kRules.size() - 3));
  if (!is_optimizing) return;
  if (manager.graphs().size() > 1) {
    hoist_transposes(root);
    prune_control(root);
  }
  order_reads_before_updates(root);
}

}  // namespace anf
