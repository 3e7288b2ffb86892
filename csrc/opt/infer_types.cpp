// A flow analysis. A parameter's type covers all of its callers, so loops and recursion need no
// special case. Types only grow, so the worklist empties.
#include <algorithm>

#include "ops/control.h"
#include "ops/infer.h"
#include "opt/passes.h"

namespace anf {
namespace {

class Inference {
 public:
  explicit Inference(Graph* root) : manager_(root) {}

  void run() {
    for (const Graph* graph : manager_.graphs()) {
      if (graph != manager_.graphs()[0]) {
        for (Node* parameter : graph->parameters) parameter->type = Kind::Never;
      }
      if (!graph->output->is_constant()) returned_by_[graph->output].push_back(graph);
      for (Node* call : manager_.calls(graph)) {
        call->type = Kind::Never;
        enqueue(call);
      }
    }
    while (!queue_.empty()) {
      Node* call = queue_.front();
      queue_.pop_front();
      queued_.erase(call);
      widen(call, evaluate(call));
    }
  }

 private:
  void enqueue(Node* call) {
    if (queued_.insert(call).second) queue_.push_back(call);
  }

  void widen(Node* node, const Type& type) {
    Type wider = node->type.join(type);
    if (wider == node->type) return;
    node->type = std::move(wider);
    for (const Use& use : manager_.uses(node)) {
      if (use.user) enqueue(use.user);
    }
    for (const Graph* graph : returned_by_[node]) {
      for (Node* caller : callers_[graph]) enqueue(caller);
    }
  }

  Type invoke(Node* site, const Graph* graph, std::span<const Type> arguments) {
    if (!graph) throw TypeError("only a primitive or a graph can be called", site->origin);
    if (graph->parameters.size() != arguments.size()) {
      throw TypeError(graph->name + " takes " + std::to_string(graph->parameters.size()) +
                          " arguments, but was given " + std::to_string(arguments.size()),
                      site->origin);
    }
    if (std::ranges::count(callers_[graph], site) == 0) callers_[graph].push_back(site);
    for (size_t i = 0; i < arguments.size(); ++i) widen(graph->parameters[i], arguments[i]);
    return graph->output->type;
  }

  Type evaluate_control(Node* call, std::span<const Type> x) {
    std::vector<Type> arguments(x.begin() + static_cast<ptrdiff_t>(first_argument(call)) - 1,
                                x.end());
    Type result = Kind::Never;
    for (const Graph* body : bodies_of(call)) result = result.join(invoke(call, body, arguments));
    if (!call->calls(Op::Loop) || !result.is(Kind::Tuple)) return result;
    if (result.elements().size() > arguments.size()) {
      throw TypeError("a loop's body returns more than it takes", call->origin);
    }
    // The carries of any trip, the first included, may be the results.
    const Nodes& parameters = bodies_of(call)[0]->parameters;
    arguments.resize(result.elements().size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      widen(parameters[i], result.elements()[i]);
      arguments[i] = arguments[i].join(result.elements()[i]);
    }
    return Type::tuple(std::move(arguments));
  }

  Type evaluate(Node* call) {
    const std::vector<Type> x = types_of(call->operands());
    if (std::ranges::count(x, Kind::Never, &Type::kind) > 0) return Kind::Never;
    if (!call->primitive()) return invoke(call, call->callee()->as_graph(), x);
    if (is_control(call)) return evaluate_control(call, x);
    if (call->calls(Op::WithRule)) {
      std::vector<Type> arguments = x[3].elements();
      for (const Type& value : x[1].elements()) arguments.push_back(value);
      for (const Type& value : x[1].elements()) {
        arguments.push_back(value.can_have_gradient() ? value.sensitivity().not_zero() : value);
      }
      invoke(call, call->operand(0)->as_graph(), arguments);
    }
    return infer(*call->primitive(), x, call->declared, call->graph->module->host().get());
  }

  Manager manager_;
  std::deque<Node*> queue_;
  NodeSet queued_;
  std::unordered_map<const Node*, std::vector<const Graph*>> returned_by_;
  std::unordered_map<const Graph*, Nodes> callers_;
};

}  // namespace

void infer_types(Graph* root) { Inference(root).run(); }

}  // namespace anf
