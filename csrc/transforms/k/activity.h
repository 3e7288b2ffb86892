// Which values a gradient can flow through, on its way to some sources.
#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace anf {

// The sources, and each of `calls` whose gradient can flow back to one of them.
NodeSet active_nodes(NodeSpan calls, NodeSpan sources);

// The same for each result of a control call, given which of its arguments are active.
std::vector<bool> active_results(const Node* call, const std::vector<bool>& arguments);

}  // namespace anf
