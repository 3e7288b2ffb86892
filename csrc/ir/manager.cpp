#include "ir/manager.h"

#include <algorithm>

namespace anf {

Manager::Manager(Graph* root) {
  discover(root);
  spread_free_variables();
  for (Graph* graph : graphs_) sort_calls(graph);
}

void Manager::discover(Graph* root) {
  constexpr size_t kUsualNodes = 64;
  entries_.reserve(kUsualNodes);
  std::vector<std::pair<const Node*, Use>> uses;
  uses.reserve(2 * kUsualNodes);
  Nodes todo;
  // Calls whose owner hasn't been reached. It may still be, if the root is nested and recursive.
  std::unordered_map<const Graph*, Nodes> waiting;
  const auto add_graph = [&](Graph* graph) -> Info& {
    auto [entry, is_new] = info_.try_emplace(graph);
    if (is_new) graphs_.push_back(graph);
    return entry->second;
  };
  const auto visit = [&](Graph* owner, Node*& input, Use use) {
    if (input->replacement) input = input->current();
    if (Graph* mentioned = input->as_graph()) {
      Info& info = add_graph(mentioned);
      info.mentioned_by.push_back(owner);
      info.uses.push_back(use);
    }
    if (input->is_constant()) return;
    if (input->graph != owner && info_[owner].is_free.insert(input).second) {
      info_[owner].free.push_back(input);
    }
    uses.emplace_back(input, use);
    if (++entries_[input].count == 1 && input->is_call()) {
      (contains(input->graph) ? todo : waiting[input->graph]).push_back(input);
    }
  };

  add_graph(root);
  for (size_t next = 0; next < graphs_.size(); ++next) {  // NOLINT(modernize-loop-convert): grows
    Graph* graph = graphs_[next];
    if (!graph->output) throw Error("graph " + graph->name + " has no output");
    if (auto found = waiting.extract(graph)) todo = std::move(found.mapped());
    visit(graph, graph->output, {nullptr, 0});
    while (!todo.empty()) {
      Node* node = todo.back();
      todo.pop_back();
      info_[node->graph].calls.push_back(node);
      for (size_t i = 0; i < node->inputs.size(); ++i) {
        visit(node->graph, node->inputs[i], {node, i});
      }
    }
  }
  group_uses(uses);
}

void Manager::group_uses(std::span<const std::pair<const Node*, Use>> found) {
  uint32_t end = 0;
  for (auto& [node, entry] : entries_) entry.first = end += entry.count;
  uses_.resize(end);
  for (size_t i = found.size(); i-- > 0;) uses_[--entries_[found[i].first].first] = found[i].second;
}

void Manager::spread_free_variables() {
  std::vector<std::pair<const Graph*, Node*>> todo;
  for (const Graph* graph : graphs_) {
    for (Node* variable : info_[graph].free) todo.emplace_back(graph, variable);
  }
  while (!todo.empty()) {
    auto [graph, variable] = todo.back();
    todo.pop_back();
    for (const Graph* user : info_[graph].mentioned_by) {
      Info& info = info_[user];
      if (variable->graph == user || !info.is_free.insert(variable).second) continue;
      info.free.push_back(variable);
      todo.emplace_back(user, variable);
    }
  }
  for (auto& [graph, info] : info_) std::ranges::sort(info.free, {}, &Node::id);
}

void Manager::sort_calls(Graph* graph) {
  Nodes wanted = std::move(info_[graph].calls);
  std::ranges::sort(wanted, {},
                    [](const Node* node) { return std::pair(node->origin.order, node->id); });

  Nodes sorted;
  sorted.reserve(wanted.size());
  Nodes stack(wanted.rbegin(), wanted.rend());
  const auto require = [&](Node* node) {
    if (!node->is_call() || node->graph != graph) return;
    const State state = entries_[node].state;
    if (state == State::Open) throw Error("a node depends on itself", node->origin);
    if (state == State::New) stack.push_back(node);
  };
  while (!stack.empty()) {
    Node* node = stack.back();
    State& state = entries_[node].state;
    if (state != State::New) {
      if (state == State::Open) sorted.push_back(node);
      state = State::Done;
      stack.pop_back();
      continue;
    }
    state = State::Open;
    for (size_t i = node->inputs.size(); i-- > 0;) {
      require(node->inputs[i]);
      if (const Graph* closure = node->inputs[i]->as_graph()) {
        for (Node* variable : free_variables(closure)) require(variable);
      }
    }
  }
  info_[graph].calls = std::move(sorted);
}

std::span<const Use> Manager::uses(const Node* node) const {
  if (const Graph* graph = node->as_graph()) {
    return contains(graph) ? info_.at(graph).uses : std::span<const Use>();
  }
  const auto found = entries_.find(node);
  if (found == entries_.end()) return {};
  return std::span(uses_).subspan(found->second.first, found->second.count);
}

std::vector<Graph*> Manager::scope() const {
  std::unordered_map<const Graph*, std::vector<Graph*>> capturers;
  for (Graph* graph : graphs_) {
    for (const Node* variable : free_variables(graph)) capturers[variable->graph].push_back(graph);
  }
  std::vector<Graph*> scope = {graphs_[0]};
  std::unordered_set<const Graph*> seen = {graphs_[0]};
  for (size_t next = 0; next < scope.size(); ++next) {
    for (Graph* graph : capturers[scope[next]]) {
      if (seen.insert(graph).second) scope.push_back(graph);
    }
  }
  return scope;
}

}  // namespace anf
