#include "pipeline/list_readers.h"

#include <algorithm>

#include "ir/clone.h"
#include "ops/aliasing.h"
#include "ops/control.h"
#include "transforms/k/activity.h"

namespace anf {
namespace {

// A user's rule need not be linear, so it must get its gradient in one piece.
bool forbids_copy(const Node* call) {
  return call->calls(Op::WithRule) || call->calls(Op::Callback) ||
         (call->primitive() && call->primitive()->happens_once());
}

// The tensors that the caller gets, and those that they are views of.
NodeSet held_by_caller(const Graph* graph) {
  const Node* output = graph->output->calls(Op::After) ? graph->output->operand(0) : graph->output;
  NodeSet held;
  for (const Node* result : output->calls(Op::Tuple) ? output->operands() : NodeSpan()) {
    for (; result && result->type.tensor(); result = aliased(result)) held.insert(result);
  }
  return held;
}

class ListReaders {
 public:
  ListReaders(Graph* graph, Nodes calls, NodeSpan sources)
      : graph_(graph), calls_(std::move(calls)), active_(active_nodes(calls_, sources)) {
    std::erase_if(calls_, [&](const Node* call) { return !active_.contains(call); });
  }

  void run() {
    find_results_before();
    for (Node* call : calls_) {
      const auto is_parted = [&](const Node* operand) {
        return carries_list(operand) && results_before_[operand] != results_before_[call];
      };
      if (std::ranges::none_of(call->operands(), is_parted)) continue;
      NodeMap copies;
      for (Node*& input : call->inputs) {
        if (carries_list(input)) input = copy_maker(input, call, copies);
      }
    }
  }

 private:
  bool carries_list(const Node* node) const {
    if (!active_.contains(node) || !node->is_call()) return false;
    return node->type.is(Kind::List) ||
           (node->calls(Op::Tuple) && std::ranges::any_of(node->operands(), [&](const Node* item) {
              return carries_list(item);
            }));
  }

  // Only a result that comes after some list's maker can be drawn into that maker's node.
  void find_results_before() {
    const NodeSet held = held_by_caller(graph_);
    NodeSet after_maker;
    for (const Node* call : calls_) {
      if (carries_list(call))
        after_maker.insert(call->calls(Op::GetItem) ? call->operand(0) : call);
    }
    for (const Node* call : calls_) {
      NodeSet& before = results_before_[call];
      for (const Node* operand : call->operands()) {
        if (!after_maker.contains(operand)) continue;
        after_maker.insert(call);
        before.insert(results_before_[operand].begin(), results_before_[operand].end());
        if (held.contains(operand)) before.insert(operand);
      }
    }
  }

  Node* copy_maker(const Node* maker, const Node* reader, NodeMap& copies) {
    if (const auto found = copies.find(maker); found != copies.end()) return found->second;
    if (forbids_copy(maker) || find_inside(maker, forbids_copy)) {
      throw Unsupported(
          "a result that depends both on another and on a list from a loop with draws or hooks",
          reader->origin);
    }
    Nodes inputs = maker->inputs;
    for (Node*& input : inputs) {
      if (Graph* body = input->as_graph()) {
        input = graph_->module->constant(clone(body, *graph_->module));
      } else if (carries_list(input) || (maker->calls(Op::GetItem) && input->is_call())) {
        input = copy_maker(input, reader, copies);
      }
    }
    Node* copy = copies[maker] = copy_call(maker, graph_, std::move(inputs));
    active_.insert(copy);  // A later reader may need a copy of this one.
    return copy;
  }

  Graph* graph_;
  Nodes calls_;
  NodeSet active_;
  std::unordered_map<const Node*, NodeSet> results_before_;
};

}  // namespace

void separate_list_readers(Graph* graph, const std::vector<bool>& requires_grad) {
  Nodes calls = Manager(graph).calls(graph);
  if (std::ranges::none_of(calls, [](const Node* call) { return call->type.is(Kind::List); }))
    return;
  Nodes sources;
  for (size_t i = 0; i < requires_grad.size(); ++i) {
    if (requires_grad[i]) sources.push_back(graph->parameters[i]);
  }
  ListReaders(graph, std::move(calls), sources).run();
}

}  // namespace anf
