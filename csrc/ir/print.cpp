#include "ir/print.h"

#include <algorithm>
#include <cctype>

#include "ir/manager.h"

namespace anf {
namespace {

class Printer {
 public:
  Printer(Graph* root, const PrintOptions& options) : manager_(root), options_(options) {
    for (Graph* graph : manager_.graphs()) {
      for (const Node* call : manager_.calls(graph)) {
        for (const Node* input : call->inputs) reserve(input->value);
      }
    }
    for (Graph* graph : manager_.graphs()) {
      const Graph* parent = innermost_owner(graph);
      depths_[graph] = parent ? depths_[parent] + 1 : 0;
      children_[parent].push_back(graph);
    }
  }

  // A graph is its header, its calls, its closures, then its output.
  std::string run() {
    std::vector<std::pair<Graph*, bool>> stack;
    const auto push_children = [&](const Graph* parent) {
      const std::vector<Graph*>& children = children_[parent];
      for (size_t i = children.size(); i-- > 0;) stack.emplace_back(children[i], false);
    };
    push_children(nullptr);
    while (!stack.empty()) {
      auto [graph, is_open] = stack.back();
      stack.pop_back();
      const std::string indent(2 * depths_[graph], ' ');
      if (is_open) {
        text_ += indent + "  return " + operand(graph->output) + "\n" + indent + "}\n";
        continue;
      }
      header(graph, indent);
      for (const Node* call : manager_.calls(graph)) statement(call, indent + "  ");
      stack.emplace_back(graph, true);
      push_children(graph);
    }
    return text_;
  }

 private:
  const Graph* innermost_owner(const Graph* graph) const {
    const Graph* parent = nullptr;
    for (const Node* variable : manager_.free_variables(graph)) {
      const auto found = depths_.find(variable->graph);
      if (found != depths_.end() && (!parent || found->second > depths_.at(parent))) {
        parent = variable->graph;
      }
    }
    return parent;
  }

  // No variable may hide a primitive that the text names.
  void reserve(const Value& value) {
    if (value.is<const Primitive*>()) taken_[value.str()] = 1;
  }

  const std::string& name(const void* thing, std::string wanted, const char* otherwise) {
    auto [entry, is_new] = names_.try_emplace(thing);
    if (!is_new) return entry->second;
    std::ranges::replace_if(
        wanted, [](unsigned char c) { return c < 128 && !std::isalnum(c); }, '_');
    static const std::unordered_set<std::string> keywords = {
        "fn", "return", "pin", "recompute", "none", "zero", "token", "true", "false", "inf", "nan"};
    const bool unusable = options_.anonymous || wanted.empty() || keywords.contains(wanted) ||
                          std::isdigit(static_cast<unsigned char>(wanted[0])) ||
                          dtype_named(wanted);
    const std::string stem = unusable ? otherwise : wanted;
    std::string text = stem;
    if (unusable || taken_.contains(text)) {
      int& count = taken_[stem];
      do text = stem + (unusable ? "" : "_") + std::to_string(++count);
      while (taken_.contains(text));
    }
    taken_.try_emplace(text, 0);
    return entry->second = text;
  }

  // A tuple with one user is written where it is used.
  bool is_inline(const Node* node) const {
    if (!node->calls(Op::Tuple) || !manager_.contains(node->graph)) return false;
    const auto uses = manager_.uses(node);
    if (uses.size() != 1) return false;
    const Node* user = uses[0].user;
    return user ? user->graph == node->graph && !user->calls(Op::Tuple)
                : node->graph->output == node;
  }

  std::string operand(const Node* node) {
    if (const Graph* graph = node->as_graph()) return name(graph, graph->name, "g");
    if (node->is_constant()) return node->value.str();
    return is_inline(node) ? expression(node) : name(node, node->name, "v");
  }

  std::string expression(const Node* call) {
    const auto text = [&](const Node* node) { return operand(node); };
    NodeSpan operands = call->operands();
    if (call->calls(Op::Tuple)) return tuple_text(operands, text);
    const Primitive* primitive = call->primitive();
    const Node* token = nullptr;
    if (primitive && primitive->has_effect) {
      token = operands.back();
      operands = operands.first(operands.size() - 1);
    }
    while (primitive && !operands.empty() && operands.size() <= primitive->arguments.size() &&
           operands.back()->is_constant() &&
           primitive->arguments[operands.size() - 1].default_value == operands.back()->value) {
      operands = operands.first(operands.size() - 1);
    }
    std::string result = operand(call->callee()) + "(";
    result += comma_separated(operands, text);
    return result + (token ? "; " + operand(token) : "") + ")";
  }

  void header(const Graph* graph, const std::string& indent) {
    text_ += indent + "fn " + name(graph, graph->name, "g") + "(";
    text_ += comma_separated(graph->parameters, [&](const Node* parameter) {
      const bool typed = options_.parameter_types && !parameter->type.is(Kind::Any);
      return operand(parameter) + (typed ? ": " + parameter->type.str() : "");
    });
    text_ += ") {\n";
  }

  void statement(const Node* call, const std::string& indent) {
    if (is_inline(call)) return;
    text_ += indent + (call->pinned ? "pin " : "") + (call->origin.recompute ? "recompute " : "");
    text_ += operand(call);
    if (options_.call_types && !call->type.is(Kind::Any)) text_ += ": " + call->type.str();
    text_ += " = " + expression(call);
    if (options_.origins && call->origin.file) {
      text_ += "  at " + Value(*call->origin.file).str() + " " + std::to_string(call->origin.line);
    }
    text_ += "\n";
  }

  Manager manager_;
  PrintOptions options_;
  std::unordered_map<const Graph*, size_t> depths_;
  std::unordered_map<const Graph*, std::vector<Graph*>> children_;
  std::unordered_map<const void*, std::string> names_;
  std::unordered_map<std::string, int> taken_;  // With the last number that was appended.
  std::string text_;
};

}  // namespace

std::string print(Graph* root, const PrintOptions& options) { return Printer(root, options).run(); }

}  // namespace anf
