// Copies of graphs.
#pragma once

#include "ir/manager.h"

namespace anf {

// A call like `original`, with other inputs, in another graph.
Node* copy_call(const Node* original, Graph* into, Nodes inputs);

// A copy of a closed graph's own calls, which mentions the same bodies as it does.
Graph* copy_own_calls(Graph* graph, std::string name);

// Copies everything that `root` can reach into a module. `copies` may start with stand-ins for
// the root's free variables, and ends with the copy of each node.
Graph* clone(Graph* root, Module& into, NodeMap& copies);
Graph* clone(Graph* root, Module& into);

// Copies the body of `callee`'s root, and the closures in its scope, to where `call` stands.
// Returns the node that can replace the call.
Node* inline_call(const Node* call, const Manager& callee);

}  // namespace anf
