// f(a...)  =>  f's body, unless f is recursive
#include "ir/clone.h"
#include "opt/rewrite.h"

namespace anf {

Node* inline_calls(const Builder&, Node* call) {
  // A tower of functions that each call the next twice would otherwise grow exponentially.
  constexpr size_t kNodeBudget = 1'000'000;
  Graph* callee = call->callee()->as_graph();
  if (!callee || call->graph->module->node_count() > kNodeBudget) return nullptr;
  const Manager manager(callee);
  return manager.root_is_recursive() ? nullptr : inline_call(call, manager);
}

}  // namespace anf
