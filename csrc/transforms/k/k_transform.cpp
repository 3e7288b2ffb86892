#include "transforms/k/k_transform.h"

#include <algorithm>

#include "ir/clone.h"
#include "ops/infer.h"
#include "transforms/k/adjoint.h"
#include "transforms/rules/registry.h"

namespace anf {
namespace {

// A user's rule is data to K: it is called from backward as it is.
bool is_rule(const Node* call, size_t input) { return input == 1 && call->calls(Op::WithRule); }

}  // namespace

// One transform of a graph and of all that it reaches.
class KTransform::Run {
 public:
  Run(KTransform& owner, Graph* root, NodeSpan weights)
      : owner_(owner), manager_(root), weights_(weights.begin(), weights.end()) {}

  Graph* run() {
    Graph* root = manager_.graphs()[0];
    for (const Node* variable : manager_.free_variables(root)) {
      if (manager_.contains(variable->graph)) {
        throw Unsupported("a gradient of a function that asks for that gradient", variable->origin);
      }
      if (variable->type.holds_function()) {
        throw Unsupported("a gradient through a function chosen outside it", variable->origin);
      }
    }
    find_live_nodes();
    Graph* result = k_graph(root);
    while (!todo_.empty()) {
      Graph* graph = todo_.back();
      todo_.pop_back();
      map_graph(graph);
    }
    return result;
  }

 private:
  // The forward graph, backward graph and adjoints of the graph being mapped.
  struct Frame {
    Builder forward;
    Builder backward;
    Adjoints adjoints{backward};
  };

  // Stop-gradient propagation: a node is live if a gradient can reach it from some output. Calls
  // that aren't live run forward only.
  void find_live_nodes() {
    Nodes todo;
    const auto mark = [&](Node* node) {
      if (node->is_constant() || !node->type.can_have_gradient()) return;
      const bool is_inside = manager_.contains(node->graph);
      if (!is_inside && !weights_.contains(node)) return;
      if (live_.insert(node).second && is_inside && node->is_call()) todo.push_back(node);
    };
    for (const Graph* graph : manager_.graphs()) mark(graph->output);
    while (!todo.empty()) {
      const Node* call = todo.back();
      todo.pop_back();
      mark(call->callee());
      for (size_t i = 0; i < call->operands().size(); ++i) {
        if (Registry::instance().carries(call, i)) mark(call->operand(i));
      }
    }
  }

  bool wants_credit(const Node* node) const { return node->as_graph() || live_.contains(node); }

  // Registered before it is filled in, so that recursion finds it.
  Graph* k_graph(Graph* graph) {
    const bool is_closed = manager_.free_variables(graph).empty();
    Graph*& k = (is_closed ? owner_.closed_ : closures_)[graph];
    if (!k) {
      k = owner_.module_.add_graph("K_" + graph->name);
      todo_.push_back(graph);
    }
    return k;
  }

  Node* k_value(Node* node) {
    if (Graph* graph = node->as_graph()) return owner_.module_.constant(k_graph(graph));
    if (node->is_constant() || !manager_.contains(node->graph)) return node;
    Node*& k = values_[node];
    if (!k) k = owner_.module_.add_hole(node->type);  // The k hole: define() patches it.
    return k;
  }

  void define(const Node* node, Node* k) {
    Node*& entry = values_[node];
    if (entry) entry->replacement = k;
    entry = k;
  }

  // A closure's sensitivity is an env. It goes to the variables that the closure captures, itself
  // or through the closures that it mentions, and so climbs one scope at a time.
  void credit(Frame& frame, const Node* node, Node* sensitivity) {
    const Graph* closure = node->as_graph();
    if (!closure) {
      if (live_.contains(node)) frame.adjoints.credit(node, sensitivity);
      return;
    }
    for (const Node* variable : manager_.free_variables(closure)) {
      if (!live_.contains(variable)) continue;
      frame.adjoints.credit(variable, owner_.read_env(frame.backward, sensitivity, variable));
    }
  }

  void map_graph(Graph* graph) {
    Graph* forward = k_graph(graph);
    Graph* backward = owner_.module_.add_graph("back_" + graph->name);
    Frame frame{Builder(forward), Builder(backward)};
    for (const Node* parameter : graph->parameters) {
      define(parameter, forward->add_parameter(parameter->name, parameter->type));
    }
    // Backward runs in the reverse of forward's order, effects included.
    const auto count = std::ssize(manager_.calls(graph));
    credit(frame, graph->output,
           backward->add_parameter("dout", graph->output->type.sensitivity()));
    int64_t position = 0;
    for (const Node* call : manager_.calls(graph)) {
      frame.forward.origin = frame.backward.origin = call->origin;
      frame.forward.origin.order = ++position;
      frame.backward.origin.order = count + 1 - position;
      frame.backward.origin.role = Role::Backward;
      frame.backward.origin.recompute = 0;
      map_call(frame, call);
    }
    frame.forward.origin = frame.backward.origin = {.order = count + 1};
    forward->output =
        frame.forward.tuple({k_value(graph->output), frame.forward.constant(backward)});
    frame.adjoints.patch();
    backward->output = results(frame, graph);
  }

  void map_call(Frame& frame, const Node* call) {
    Nodes inputs;
    std::vector<bool> needs;
    for (size_t i = 0; i < call->inputs.size(); ++i) {
      inputs.push_back(is_rule(call, i) ? call->inputs[i] : k_value(call->inputs[i]));
      if (i == 0) continue;
      needs.push_back(live_.contains(call) && wants_credit(call->inputs[i]) &&
                      Registry::instance().carries(call, i - 1));
    }
    if (call->primitive() && std::ranges::count(needs, true) == 0) {
      Node* copy = copy_call(call, frame.forward.graph, std::move(inputs));
      copy->origin = frame.forward.origin;
      define(call, copy);
      return;
    }
    Node* callee =
        call->primitive() ? frame.forward.constant(owner_.bprop_to_k(call, needs)) : inputs[0];
    Node* pair = frame.forward.apply(callee, {inputs.begin() + 1, inputs.end()},
                                     Type::tuple({call->type, Kind::Function}));
    define(call, frame.forward.item(pair, 0));
    if (!live_.contains(call)) return;

    // Slot i of the bprop's result belongs to input i, so slot 0 is the callee's env.
    std::vector<Type> slots;
    for (const Node* input : call->inputs) slots.push_back(input->type.sensitivity());
    Node* gradients = frame.backward.apply(frame.forward.item(pair, 1), {frame.adjoints.hole(call)},
                                           Type::tuple(std::move(slots)));
    for (size_t i = 0; i < call->inputs.size(); ++i) {
      if (i == 0 || needs[i - 1]) credit(frame, call->inputs[i], frame.backward.item(gradients, i));
    }
  }

  Node* results(Frame& frame, const Graph* graph) {
    Node* env = frame.backward.zero();
    for (const Node* variable : manager_.free_variables(graph)) {
      Node* sensitivity = frame.adjoints.total(variable);
      if (sensitivity->type.is(Kind::Zero)) continue;
      env = frame.backward.call(Op::EnvSet, {env, owner_.key(variable), sensitivity});
    }
    Nodes slots = {env};
    for (const Node* parameter : graph->parameters)
      slots.push_back(frame.adjoints.total(parameter));
    return frame.backward.tuple(std::move(slots));
  }

  KTransform& owner_;
  Manager manager_;
  NodeSet weights_;
  NodeSet live_;
  std::unordered_map<const Graph*, Graph*> closures_;
  NodeMap values_;
  std::vector<Graph*> todo_;
};

Graph* KTransform::transform(Graph* function, NodeSpan weights) {
  return Run(*this, function, weights).run();
}

Node* KTransform::key(const Node* variable) {
  return module_.constant(keys_.try_emplace(variable, std::ssize(keys_)).first->second);
}

Node* KTransform::read_env(const Builder& builder, Node* env, const Node* variable) {
  return builder.call(Op::EnvGet, {env, key(variable)}, variable->type.sensitivity());
}

// BpropToK: runs the primitive, and returns its result with a closure over its rule.
Graph* KTransform::bprop_to_k(const Node* call, const std::vector<bool>& needs) {
  const Primitive& primitive = *call->primitive();
  const std::vector<Type> types = types_of(call->operands());
  Graph*& forward = primitives_[Type::tuple({call->callee()->type, Type::tuple(types), call->type,
                                             Type::of(Value::Tuple(needs.begin(), needs.end()))})];
  if (forward) return forward;

  forward = module_.add_graph("K_" + primitive.label);
  Nodes inputs = {call->callee()};
  for (const Type& type : types) inputs.push_back(forward->add_parameter("", type));
  Node* out = copy_call(call, forward, std::move(inputs));
  out->origin = {};  // Each call that is inlined brings its own.

  const Builder backward(module_.add_graph("back_" + primitive.label));
  Node* dout = backward.graph->add_parameter("dout", call->type.sensitivity());
  Nodes slots =
      Registry::instance().bprop(backward, primitive, forward->parameters, out, dout, needs);
  slots.insert(slots.begin(), backward.zero());
  backward.graph->output = backward.tuple(std::move(slots));
  forward->output = Builder(forward).tuple({out, module_.constant(backward.graph)});
  return forward;
}

}  // namespace anf
