// y = f(a), b = write_at(a, ...)           =>  y = f(a), b = write_at(after(a, y), ...)
// v = select(a, ...), b = write_at(a, ...), f(v)  =>  c = clone(v), write_at(after(a, c), ...),
// f(c)
//
// An update copies the whole tensor if anything will still read the old one. Fusion is free to put
// a read off, so each read is tied to its place before the update. A part that is read afterwards
// is copied out first.
#include <algorithm>

#include "ir/manager.h"
#include "ops/aliasing.h"
#include "ops/builder.h"
#include "ops/updates.h"
#include "opt/passes.h"

namespace anf {
namespace {

class ReadOrderer {
 public:
  ReadOrderer(const Manager& manager, const Graph* graph) : manager_(manager), graph_(graph) {
    for (const Node* call : manager.calls(graph)) positions_.emplace(call, positions_.size());
  }

  void run() {
    for (Node* call : manager_.calls(graph_)) {
      for (Node* updated : updated_by(call)) {
        if (updated->graph == graph_) order(call, updated);
      }
    }
  }

 private:
  // A list is read when its last user runs. What leaves the graph is read after everything.
  size_t time_of(const Node* reader) const {
    const auto found = positions_.find(reader);
    if (found == positions_.end()) return SIZE_MAX;
    size_t time = found->second;
    if (!reader->calls(Op::Tuple)) return time;
    for (const Use& use : manager_.uses(reader)) time = std::max(time, time_of(use.user));
    return time;
  }

  // The calls that must run before `update`, so that it finds the memory of `owner` unshared.
  Nodes readers_of(Node* owner, const Node* update) {
    const size_t deadline = positions_.at(update);
    Nodes readers;
    for (Nodes views = {owner}; !views.empty();) {
      Node* view = views.back();
      views.pop_back();
      Node* copy = nullptr;
      for (const auto [user, position] : manager_.uses(view)) {
        if (!user || user == update || user->graph != graph_ || user->inputs[position] != view) {
          continue;
        }
        const bool is_piece = user->calls(Op::GetItem) && view_call(user);
        if (is_piece || (position == 1 && aliased(user) == view)) {
          views.push_back(user);
        } else if (time_of(user) < deadline) {
          // Only a call with one result is ever put off.
          if (user->type.tensor()) readers.push_back(user);
        } else if (view->type.tensor() && is_part(view) && time_of(view) < deadline) {
          if (!copy) copy = readers.emplace_back(copy_out(view));
          user->inputs[position] = copy;
        }
      }
    }
    return readers;
  }

  Node* copy_out(Node* view) {
    Node* copy = Builder(view->graph, view->origin).call("clone", {view});
    positions_.emplace(copy, positions_.at(view));
    return copy;
  }

  // The calls from position `first` on that `update` is computed from.
  NodeSet sources_of(const Node* update, size_t first) const {
    NodeSet sources;
    for (std::vector todo = {update}; !todo.empty();) {
      const Node* call = todo.back();
      todo.pop_back();
      for (const Node* input : call->inputs) {
        const auto found = positions_.find(input);
        if (found != positions_.end() && found->second >= first && sources.insert(input).second) {
          todo.push_back(input);
        }
      }
    }
    return sources;
  }

  void order(Node* update, Node* updated) {
    const Nodes readers = readers_of(memory_owner(updated), update);
    if (readers.empty()) return;
    size_t first = SIZE_MAX;
    for (const Node* reader : readers) first = std::min(first, positions_.at(reader));
    NodeSet earlier = sources_of(update, first);
    const auto operand = std::ranges::find(update->inputs, updated);
    if (operand == update->inputs.end()) return;  // Both sides of a branch update it.
    const Builder builder(update->graph, update->origin);
    for (Node* reader : readers) {
      if (earlier.insert(reader).second) *operand = builder.call(Op::After, {*operand, reader});
    }
  }

  const Manager& manager_;
  const Graph* graph_;
  std::unordered_map<const Node*, size_t> positions_;
};

}  // namespace

void order_reads_before_updates(Graph* root) {
  const Manager manager(root);
  for (const Graph* graph : manager.graphs()) ReadOrderer(manager, graph).run();
}

}  // namespace anf
