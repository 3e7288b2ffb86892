// Graphs as Graphviz text.
#pragma once

#include "ir/graph.h"

namespace anf {

// Statements for a digraph: a box for each graph that `root` can reach. A dashed edge brings a free
// variable, and a dotted one a graph. `prefix` keeps several roots' names apart.
std::string dot_statements(Graph* root, const std::string& prefix);

}  // namespace anf
