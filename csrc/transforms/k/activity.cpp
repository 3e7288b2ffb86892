#include "transforms/k/activity.h"

#include <algorithm>
#include <map>

#include "ops/control.h"
#include "transforms/rules/registry.h"

namespace anf {
namespace {

using Flags = std::vector<bool>;

class Activity {
 public:
  NodeSet of_calls(NodeSpan calls, NodeSet active) {
    std::unordered_map<const Node*, Flags> results;
    for (const Node* call : calls) {
      bool is_active = false;
      const auto source = call->calls(Op::GetItem) ? results.find(call->operand(0)) : results.end();
      if (is_control(call)) {
        Flags arguments;
        for (Node* argument : passed_by(call))
          arguments.push_back(active.contains(argument->current()));
        is_active =
            std::ranges::count(results[call] = of_control(call, std::move(arguments)), true) > 0;
      } else if (source != results.end() && call->operand(1)->type.integer() >= 0) {
        const auto index = static_cast<size_t>(call->operand(1)->type.integer().value());
        is_active = index < source->second.size() && source->second[index];
      } else {
        for (size_t i = 0; i < call->operands().size() && !is_active; ++i) {
          is_active = active.contains(call->operand(i)) && Registry::instance().carries(call, i);
        }
      }
      if (is_active) active.insert(call);
    }
    return active;
  }

  Flags of_control(const Node* call, Flags arguments) {
    Flags results(call->type.elements().size());
    if (std::ranges::count(arguments, true) == 0) return results;
    const std::vector<Graph*> bodies = bodies_of(call);
    if (call->calls(Op::Invoke)) return of_function(bodies[0], arguments, results);
    if (chooses_body(call)) {
      for (Graph* body : bodies) add_results(body, arguments, results);
      return results;
    }
    std::copy_n(arguments.begin(), results.size(), results.begin());
    for (Flags before; std::exchange(before, results) != results;) {
      add_results(bodies[0], arguments, results);
      std::copy_n(results.begin(), results.size(), arguments.begin());
    }
    return results;
  }

 private:
  // A recursive call sees the answer so far, so the body is walked until that stops growing.
  Flags of_function(Graph* body, const Flags& arguments, const Flags& none) {
    const auto [entry, is_new] = open_.try_emplace({body, arguments}, none);
    Flags& results = entry->second;
    if (!is_new) return results;
    for (Flags before; std::exchange(before, results) != results;) {
      add_results(body, arguments, results);
    }
    return std::move(open_.extract(entry).mapped());
  }

  void add_results(Graph* body, const Flags& arguments, Flags& results) {
    NodeSet sources;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i]) sources.insert(body->parameters[i]);
    }
    const NodeSet active = of_calls(Manager(body).calls(body), std::move(sources));
    const Node* output = body->output;
    for (size_t i = 0; i < results.size(); ++i) {
      // A body that K is still working on has yet to gain its last result.
      const bool is_listed = output->calls(Op::Tuple) && i < output->operands().size();
      if (active.contains(is_listed ? output->operand(i) : output)) results[i] = true;
    }
  }

  std::map<std::pair<const Graph*, Flags>, Flags> open_;
};

}  // namespace

NodeSet active_nodes(NodeSpan calls, NodeSpan sources) {
  return Activity().of_calls(calls, {sources.begin(), sources.end()});
}

Flags active_results(const Node* call, Flags arguments) {
  return Activity().of_control(call, std::move(arguments));
}

}  // namespace anf
