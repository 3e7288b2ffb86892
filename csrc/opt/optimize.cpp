// The order of the passes.
#include "ir/manager.h"
#include "opt/passes.h"
#include "opt/rewrite.h"

namespace anf {
namespace {

// A program can't run without the required rewrites. The optional ones only make it faster.
struct Rewrites {
  std::vector<Rewrite> required;
  std::vector<Rewrite> optional;

  std::vector<Rewrite> chosen() const {
    std::vector<Rewrite> rules = required;
    if (is_optimizing) rules.insert(rules.end(), optional.begin(), optional.end());
    return rules;
  }
};

}  // namespace

void optimize(Graph* root) {
  const Rewrites rewrites = {.required = {inline_calls, fold_branches, remove_tuples, remove_zeros},
                             .optional = {remove_envs, simplify_algebra}};
  const std::vector<Rewrite> rules = rewrites.chosen();
  bool types_are_fresh = false;
  while (true) {
    const bool rewrote = run_pass("rewrite", rewrite, root, rules);
    if (run_pass("merge_common", merge_common, root) || rewrote) {
      types_are_fresh = false;
      continue;
    }
    // The driver keeps one graph's types up to date, but can't see through calls.
    if (types_are_fresh || Manager(root).graphs().size() == 1) return;
    run_pass("prune_control", prune_control, root);
    run_pass("infer_types", infer_types, root);
    types_are_fresh = true;
  }
}

void finalize(Graph* root) {
  const Rewrites rewrites = {
      .required = {erase_gradient_marks, remove_tuples, remove_zeros},
      .optional = {fill_by_mask, write_parts_in_place, add_parts_in_place, split_reductions}};
  const Manager manager(root);
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      call->pinned = false;
      if (call->calls(Op::Bind) && call->operand(0)->calls(Op::Aten))
        call->operand(0)->pinned = true;
    }
  }
  run_pass("finalize", rewrite, root, rewrites.chosen());
  if (!is_optimizing) return;
  if (manager.graphs().size() > 1) {
    run_pass("hoist_transposes", hoist_transposes, root);
    run_pass("prune_control", prune_control, root);
  }
  run_pass("order_reads_before_updates", order_reads_before_updates, root);
}

}  // namespace anf
