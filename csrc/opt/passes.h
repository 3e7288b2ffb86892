// Passes over a whole program. Those that return a bool say whether they changed it.
#pragma once

#include <atomic>

#include "ir/verify.h"

namespace anf {

// While this is false, what is compiled gets only the passes that it needs in order to run, and no
// kernels. Tests compare such programs with optimised ones.
inline std::atomic<bool> is_optimizing = true;

// While this is true, the verifier runs after every pass. Tests set it.
inline std::atomic<bool> is_verifying = false;

// Runs a pass, and then the verifier if that is asked for. A fault that it finds names the pass.
template <typename Pass, typename... Arguments>
auto run_pass(const char* name, Pass pass, Graph* root, Arguments&&... arguments) {
  const auto check = [&] {
    if (is_verifying) verify_after(name, root);
  };
  if constexpr (std::is_void_v<std::invoke_result_t<Pass, Graph*, Arguments...>>) {
    pass(root, std::forward<Arguments>(arguments)...);
    check();
  } else {
    auto result = pass(root, std::forward<Arguments>(arguments)...);
    check();
    return result;
  }
}

// Gives every node a type, starting from the root's parameters. A graph has one type for each
// parameter, which covers all of its callers.
void infer_types(Graph* root);

// A typed copy of `source` for these arguments. Tensor identity and the order of reads and writes
// are kept.
Graph* specialize(Graph* source, std::span<const Type> arguments, Module& into);

// Common subexpressions: f(a), f(a)  =>  f(a), within one graph.
bool merge_common(Graph* root);

// Drops the arguments and results of control calls that nothing reads. Other dead code goes by
// being unreachable.
bool prune_control(Graph* root);

// Turns what the bodies of control calls capture into arguments. One that asks for a gradient
// waits, and this returns whether any does.
bool lift_bodies(Graph* root);

// Transposes a loop's weights once, before it starts. Only for code that won't be differentiated.
void hoist_transposes(Graph* root);

// Has whatever reads a tensor do so before a part of it is changed, which can then be done in
// place. Only for code that won't be rewritten again.
void order_reads_before_updates(Graph* root);

// Pins every tensor whose identity or memory can be observed: the root's results and what they
// are views of, the targets of a gradient, and the operands of as_strided.
void pin_observed(Graph* root);

// If two or more of the root's results come from branches or loops, pins the calls that may have
// made them, and returns true. They would share memory if those were merged, or a copy dropped.
bool pin_makers(Graph* root);

// Gives a symbol to each size in the root that depends on data.
bool name_sizes(Graph* root);

// Those of the root's parameters, and those that it binds.
std::vector<Symbol> symbols_of(Graph* root);

// Applies every rewrite and the passes above until nothing changes.
void optimize(Graph* root);

// Removes the pins and marks that only differentiation needs. The last pass before lowering.
void finalize(Graph* root);

}  // namespace anf
