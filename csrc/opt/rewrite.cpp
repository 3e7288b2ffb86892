#include "opt/rewrite.h"

#include "ir/manager.h"
#include "ops/infer.h"

namespace anf {
namespace {

class Sweep {
 public:
  explicit Sweep(std::span<const Rewrite> rules) : rules_(rules) {}

  bool run(Graph* root) {
    const Manager manager(root);
    for (const Graph* graph : manager.graphs()) {
      int64_t order = 0;
      for (Node* call : manager.calls(graph)) call->origin.order = ++order;
      for (Node* call : manager.calls(graph)) visit(call);
    }
    return changed_;
  }

 private:
  bool is_pending(const Node* node, const Graph* graph) const {
    return node->is_call() && node->graph == graph && !visited_.contains(node);
  }

  void visit(Node* start) {
    Nodes stack = {start};
    while (!stack.empty()) {
      Node* call = stack.back();
      const size_t depth = stack.size();
      if (!visited_.contains(call)) {
        for (Node*& input : call->inputs) {
          input = input->current();
          if (is_pending(input, call->graph)) stack.push_back(input);
        }
        if (stack.size() > depth) continue;
      }
      stack.pop_back();
      if (!visited_.insert(call).second) continue;
      if (Node* replacement = simplify(call)) {
        call->replacement = replacement = replacement->current();
        changed_ = true;
        if (is_pending(replacement, call->graph)) stack.push_back(replacement);
      }
    }
  }

  Node* simplify(Node* call) const {
    const Builder builder(call->graph, call->origin);
    for (Node*& input : call->inputs) {
      const Value* known = input->is_parameter() ? input->type.value() : nullptr;
      if (known) input = builder.constant(*known);
    }
    if (const Primitive* primitive = call->primitive(); primitive && !is_control(call)) {
      call->type = infer(call);
      if (is_foldable(*primitive, call->type)) return builder.constant(*call->type.value());
    }
    if (call->pinned) return nullptr;
    for (const Rewrite rule : rules_) {
      if (Node* replacement = rule(builder, call)) return replacement;
    }
    return nullptr;
  }

  std::span<const Rewrite> rules_;
  NodeSet visited_;
  bool changed_ = false;
};

}  // namespace

bool rewrite(Graph* root, std::span<const Rewrite> rules) { return Sweep(rules).run(root); }

}  // namespace anf
