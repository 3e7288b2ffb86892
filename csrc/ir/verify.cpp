#include "ir/verify.h"

#include <algorithm>

#include "ir/manager.h"

namespace anf {
namespace {

void verify_call(const Node* call) {
  if (call->inputs.empty()) throw Error("a call has no callee", call->origin);
  const size_t given = call->operands().size();
  const auto expect = [&](size_t count, bool or_more) {
    if (given == count || (or_more && given > count)) return;
    throw Error(call->callee()->value.str() + " takes " + std::to_string(count) +
                    " operands, but was given " + std::to_string(given),
                call->origin);
  };
  if (const Primitive* primitive = call->primitive()) {
    expect(primitive->arguments.size() + (primitive->has_effect ? 1 : 0), primitive->is_variadic);
  } else if (const Graph* graph = call->callee()->as_graph()) {
    expect(graph->parameters.size(), false);
  } else {
    throw Error("only a primitive or a graph can be called", call->origin);
  }
}

void verify_input(const Node* input, const Graph* user) {
  if (!input->is_parameter()) return;
  if (!input->graph) throw Error("a hole was never filled in " + user->name);
  if (std::ranges::count(input->graph->parameters, input) != 1) {
    throw Error(input->name + " is not a parameter of " + input->graph->name);
  }
}

void verify_graphs(Graph* root, bool may_capture) {
  const Manager manager(root);  // Finds cycles.
  NodeSet checked;
  for (const Graph* graph : manager.graphs()) {
    verify_input(graph->output, graph);
    for (const Node* call : manager.calls(graph)) {
      verify_call(call);
      for (const Node* input : call->inputs) {
        if (checked.insert(input).second) verify_input(input, graph);
      }
    }
  }
  // A variable used outside its owner climbs through every mention, up to the root.
  for (const Node* variable : manager.free_variables(root)) {
    if (may_capture && !manager.contains(variable->graph)) continue;
    throw Error("a variable of " + variable->graph->name + " is used outside it", variable->origin);
  }
}

}  // namespace

void verify(Graph* root) { verify_graphs(root, false); }

void verify_after(const char* pass, Graph* root) {
  try {
    verify_graphs(root, true);
  } catch (const Error& fault) {
    throw std::logic_error(std::string("after ") + pass + ": " + fault.what());
  }
}

}  // namespace anf
