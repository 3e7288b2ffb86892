#include "transforms/k/activity.h"

#include <algorithm>
#include <map>

#include "ops/control.h"
#include "transforms/rules/registry.h"

namespace anf {
namespace {

using Flags = std::vector<bool>;

// Each body is summarised for the arguments that it gets, or nested bodies would take exponential
// time.
class Activity {
 public:
  // A recursive call sees the summary so far, so `walk` is repeated until none grows.
  template <typename Walk>
  auto settled(Walk walk) {
    while (true) {
      ++round_;
      has_recursed_ = has_grown_ = false;
      auto answer = walk();
      if (!has_recursed_ || !has_grown_) return answer;
    }
  }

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
    if (!call->calls(Op::Loop)) {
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
  struct Summary {
    Flags results;
    int round = 0;  // In which the body was last walked.
    bool is_open = false;
  };

  void add_results(Graph* body, const Flags& arguments, Flags& results) {
    Summary& summary = summaries_[{body, arguments}];
    summary.results.resize(std::max(summary.results.size(), results.size()));
    has_recursed_ |= summary.is_open;
    if (std::exchange(summary.round, round_) != round_) summarize(body, arguments, summary);
    for (size_t i = 0; i < results.size(); ++i) results[i] = results[i] || summary.results[i];
  }

  void summarize(Graph* body, const Flags& arguments, Summary& summary) {
    NodeSet sources;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i]) sources.insert(body->parameters[i]);
    }
    const auto [calls, is_new] = calls_.try_emplace(body);
    if (is_new) calls->second = Manager(body).calls(body);
    summary.is_open = true;
    const NodeSet active = of_calls(calls->second, std::move(sources));
    summary.is_open = false;
    const Node* output = body->output;
    for (size_t i = 0; i < summary.results.size(); ++i) {
      // A body that K is still working on has yet to gain its last result.
      const bool is_listed = output->calls(Op::Tuple) && i < output->operands().size();
      if (summary.results[i] || !active.contains(is_listed ? output->operand(i) : output)) continue;
      summary.results[i] = has_grown_ = true;
    }
  }

  std::map<std::pair<const Graph*, Flags>, Summary> summaries_;
  std::map<const Graph*, Nodes> calls_;
  int round_ = 0;
  bool has_recursed_ = false;
  bool has_grown_ = false;
};

}  // namespace

NodeSet active_nodes(NodeSpan calls, NodeSpan sources) {
  Activity activity;
  return activity.settled(
      [&] { return activity.of_calls(calls, {sources.begin(), sources.end()}); });
}

Flags active_results(const Node* call, const Flags& arguments) {
  Activity activity;
  return activity.settled([&] { return activity.of_control(call, arguments); });
}

}  // namespace anf
