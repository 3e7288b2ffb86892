#include "pipeline/history_flags.h"

#include <algorithm>
#include <map>

#include "ops/aliasing.h"
#include "ops/builder.h"
#include "ops/control.h"
#include "transforms/rules/registry.h"

namespace anf {
namespace {

// What a flag may be. One that may be neither belongs to code that is never reached.
struct FlagRange {
  bool may_be_false = false;
  bool may_be_true = false;

  static FlagRange of(bool flag) { return {!flag, flag}; }
  bool is_in_doubt() const { return may_be_false && may_be_true; }
  bool operator==(const FlagRange&) const = default;

  // Of a value that is one of two.
  FlagRange joined(FlagRange other) const {
    return {may_be_false || other.may_be_false, may_be_true || other.may_be_true};
  }
  // Of a value that is computed from two.
  FlagRange combined(FlagRange other) const {
    if (*this == FlagRange() || other == FlagRange()) return {};
    return {may_be_false && other.may_be_false, may_be_true || other.may_be_true};
  }
};

// The position of the result that a node reads, if that is a control call's.
std::optional<int64_t> control_result(const Node* node) {
  const bool reads_control = node->calls(Op::GetItem) && is_control(node->operand(0));
  return reads_control ? node->operand(1)->type.integer() : std::nullopt;
}

class HistoryFlags {
 public:
  HistoryFlags(Graph* root, const std::vector<bool>& requires_grad)
      : module_(*root->module), manager_(root) {
    for (size_t i = 0; i < root->parameters.size(); ++i)
      ranges_[root->parameters[i]] = FlagRange::of(i < requires_grad.size() && requires_grad[i]);
    list_calls(root);
    while (std::exchange(has_widened_, false)) {
      for (const Node* call : calls_) is_control(call) ? enter(call) : widen(call, range_for(call));
    }
  }

  // Flags that are not made yet are holes, so a long chain of branches needs no deep recursion.
  Nodes flags_of(NodeSpan values) {
    Nodes flags;
    for (Node* value : values) flags.push_back(flag_to_come(value));
    while (!holes_.empty()) {
      const auto [hole, value] = holes_.back();
      holes_.pop_back();
      hole->replacement = make_flag(value);
    }
    for (Node*& flag : flags) flag = flag->current();
    return flags;
  }

 private:
  void list_calls(Graph* root) {
    std::vector<Graph*> graphs = {root};
    for (size_t next = 0; next < graphs.size(); ++next) {
      for (Node* call : manager_.calls(graphs[next])) {
        calls_.push_back(call);
        for (Graph* body : bodies_of(call)) {
          if (sites_[body].empty()) graphs.push_back(body);
          sites_[body].push_back(call);
        }
      }
    }
  }

  // The analysis

  FlagRange range_of(const Node* node) {
    return node->is_constant() || !node->type.can_have_gradient() ? FlagRange::of(false)
                                                                  : ranges_[node];
  }

  void widen(const Node* node, FlagRange range) { widen(ranges_[node], range); }

  void widen(FlagRange& known, FlagRange range) {
    has_widened_ |= known.joined(range) != known;
    known = known.joined(range);
  }

  FlagRange range_of_result(const Graph* body, size_t i) {
    const Node* output = body->output->current();
    return range_of(output->calls(Op::Tuple) ? output->operand(i) : output);
  }

  void enter(const Node* call) {
    const NodeSpan arguments = passed_by(call);
    const size_t count = call->type.elements().size();
    bool any_may_be_true = false;
    for (const Graph* body : bodies_of(call)) {
      for (size_t i = 0; i < arguments.size(); ++i)
        widen(body->parameters[i], range_of(arguments[i]->current()));
      for (size_t i = 0; i < count; ++i) {
        FlagRange range = range_of_result(body, i);
        if (call->calls(Op::Loop)) {
          widen(body->parameters[i], range);
          if (may_skip(call)) range = range.joined(range_of(arguments[i]->current()));
        }
        widen(results_[{call, i}], range);
        any_may_be_true |= range.may_be_true;
      }
    }
    widen(call, FlagRange::of(any_may_be_true));
  }

  static bool may_skip(const Node* loop) {
    const Value* go = passed_by(loop)[0]->current()->type.constant();
    return !go || *go != Value(true);
  }

  FlagRange range_for(const Node* call) {
    if (const auto i = control_result(call)) return results_[{call->operand(0), *i}];
    if (is_made_leaf(call)) return FlagRange::of(true);
    FlagRange range = FlagRange::of(false);
    for (const Node* operand : gradient_inputs(call)) range = range.combined(range_of(operand));
    return range;
  }

  static Nodes gradient_inputs(const Node* call) {
    Nodes operands;
    for (size_t i = 0; i < call->operands().size(); ++i) {
      if (Registry::instance().carries(call, i)) operands.push_back(call->operand(i));
    }
    return operands;
  }

  // The flags

  Node* flag_to_come(Node* value) {
    value = value->current();
    if (const FlagRange range = range_of(value); !range.is_in_doubt())
      return module_.constant(!range.may_be_false);
    if (is_control(value)) return module_.constant(true);
    return holes_.emplace_back(module_.add_hole(Kind::Bool), value).first;
  }

  Node* make_flag(Node* value) {
    const Builder builder(value->graph, {.order = INT64_MAX});
    Node* flag = nullptr;
    NodeSet seen = {value};
    for (Nodes todo = {value}; !todo.empty();) {
      Node* node = todo.back();
      todo.pop_back();
      if (is_control(node)) return module_.constant(true);  // Its results are read as a whole.
      if (node->is_parameter() || control_result(node)) {
        Node* found = node->is_parameter() ? flag_of_parameter(node) : flag_of_result(node);
        flag = flag ? builder.call("num.or", {flag, found}) : found;
        continue;
      }
      for (Node* operand : gradient_inputs(node)) {
        if (range_of(operand).is_in_doubt() && seen.insert(operand).second) todo.push_back(operand);
      }
    }
    return flag ? flag : module_.constant(true);
  }

  // Has these bodies give the flag of result `i` too, and returns its position.
  size_t add_result(const Node* site, size_t i) {
    const size_t position = site->type.elements().size();
    const std::vector<Graph*> bodies = bodies_of(site);
    for (Graph* body : bodies) {
      Nodes results = results_of(body);
      results.push_back(flag_to_come(results[i]));
      set_results(body, std::move(results));
    }
    for (Node* call : sites_.at(bodies[0])) add_result_type(call, Kind::Bool);
    return position;
  }

  Node* flag_of_parameter(const Node* parameter) {
    if (const auto found = made_.find(parameter); found != made_.end()) return found->second;
    const Nodes& sites = sites_.at(parameter->graph);
    const size_t i = position_of(parameter);
    const bool is_carry = sites[0]->calls(Op::Loop) && i < sites[0]->type.elements().size();
    const size_t position =
        is_carry ? add_result(sites[0], i) : parameter->graph->parameters.size();
    for (Graph* body : bodies_of(sites[0])) {
      const Node* flagged = body->parameters[i];
      made_[flagged] = insert_parameter(body, position, Kind::Bool);
      made_[flagged]->name = "needs_grad";
    }
    for (Node* call : sites) {
      Node* flag = flag_to_come(passed_by(call)[i]);
      const auto place = static_cast<ptrdiff_t>(first_argument(call) + position);
      call->inputs.insert(call->inputs.begin() + place, flag);
    }
    return made_.at(parameter);
  }

  Node* flag_of_result(const Node* read) {
    Node* call = read->operand(0);
    const auto i = static_cast<size_t>(control_result(read).value());
    Graph* body = bodies_of(call)[0];
    const Builder builder(call->graph, call->origin);
    if (!call->calls(Op::Loop)) {
      const auto [entry, is_new] = positions_.try_emplace({body, i});
      if (is_new) entry->second = add_result(call, i);
      return builder.item(call, entry->second);
    }
    if (range_of_result(body, i) == FlagRange::of(true)) {  // It is enough that there is a trip.
      Node* has_trips =
          builder.call("num.ne", {passed_by(call)[0]->current(), builder.constant(0)});
      return builder.call("num.or", {has_trips, flag_to_come(passed_by(call)[i])});
    }
    return builder.item(call, position_of(flag_of_parameter(body->parameters[i])));
  }

  static size_t position_of(const Node* parameter) {
    const Nodes& all = parameter->graph->parameters;
    return std::ranges::find(all, parameter) - all.begin();
  }

  Module& module_;
  Manager manager_;
  Nodes calls_;  // Of the root and of every body.
  std::unordered_map<const Graph*, Nodes> sites_;
  std::unordered_map<const Node*, FlagRange> ranges_;
  std::map<std::pair<const Node*, size_t>, FlagRange> results_;  // Of control calls.
  bool has_widened_ = true;

  std::vector<std::pair<Node*, Node*>> holes_;  // Each with the value whose flag it will be.
  NodeMap made_;                                // The flags of parameters.
  std::map<std::pair<const Graph*, size_t>, size_t> positions_;  // Of the flags of results.
};

}  // namespace

bool add_history_flags(Graph* root, const std::vector<bool>& requires_grad) {
  const Manager manager(root);
  if (manager.graphs().size() == 1 || std::ranges::count(requires_grad, true) == 0) return false;
  // A graph that returned a control call's tuple whole would gain that call's flags.
  for (const Graph* graph : manager.graphs()) {
    for (const Node* call : manager.calls(graph)) {
      for (Graph* body : bodies_of(call)) {
        if (!body->output->calls(Op::Tuple)) set_results(body, results_of(body));
      }
    }
  }
  const Builder last(root, {.order = INT64_MAX});
  Node*& output = root->output->calls(Op::After) ? root->output->inputs[1] : root->output;
  Nodes results = last.items(output);
  if (!output->calls(Op::Tuple)) output = last.tuple(results);

  const Nodes flags = HistoryFlags(root, requires_grad).flags_of(results);
  if (std::ranges::all_of(flags, &Node::is_constant)) return false;
  results.insert(results.end(), flags.begin(), flags.end());
  output = last.tuple(std::move(results));
  return true;
}

}  // namespace anf
