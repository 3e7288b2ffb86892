#include "ir/dot.h"

#include <iomanip>
#include <sstream>

#include "ir/manager.h"

namespace anf {
namespace {

// The callee, with the constant operands in their places.
std::string label_of(const Node* node) {
  if (node->is_parameter()) return node->name.empty() ? "parameter" : node->name;
  const auto text = [](const Node* x) { return x->is_constant() ? x->value.str() : "."; };
  return text(node->callee()) + "(" + comma_separated(node->operands(), text) + ")";
}

}  // namespace

std::string dot_statements(Graph* root, const std::string& prefix) {
  const Manager manager(root);
  std::ostringstream boxes;
  std::ostringstream edges;
  std::unordered_map<const void*, std::string> names;
  const auto name = [&](const void* thing) -> const std::string& {
    return names.try_emplace(thing, prefix + std::to_string(names.size())).first->second;
  };
  const auto connect = [&](const Node* input, const void* user, const Graph* owner) {
    if (const Graph* graph = input->as_graph()) {
      edges << "  " << name(graph) << " -> " << name(user) << " [style=dotted];\n";
    } else if (!input->is_constant()) {
      edges << "  " << name(input) << " -> " << name(user)
            << (input->graph == owner ? ";\n" : " [style=dashed];\n");
    }
  };
  for (const Graph* graph : manager.graphs()) {
    boxes << "  subgraph cluster_" << name(graph) << " {\n    label=" << std::quoted(graph->name)
          << ";\n    " << name(graph) << " [label=return, shape=plain];\n";
    for (const Nodes* nodes : {&graph->parameters, &manager.calls(graph)}) {
      for (const Node* node : *nodes) {
        const std::string type = node->type.is(Kind::Any) ? "" : "\n" + node->type.str();
        boxes << "    " << name(node) << " [label=" << std::quoted(label_of(node) + type)
              << (node->is_call() ? ", shape=box];\n" : "];\n");
        for (const Node* input : node->inputs) connect(input, node, graph);
      }
    }
    connect(graph->output, graph, graph);
    boxes << "  }\n";
  }
  return boxes.str() + edges.str();
}

}  // namespace anf
