#include "transforms/jvp/jvp.h"

#include <algorithm>
#include <map>

#include "ir/clone.h"
#include "ops/control.h"
#include "transforms/jvp/tangent_rules.h"
#include "transforms/k/requests.h"

namespace anf {
namespace {

using Flags = std::vector<bool>;

// The recursive functions that have been transformed, by which arguments have tangents.
using Recursions = std::map<std::pair<const Graph*, Flags>, Graph*>;

// The tangents of one graph's nodes.
class Tangents {
 public:
  Tangents(Graph* graph, Recursions& recursions) : builder_(graph), recursions_(recursions) {}

  void set(const Node* primal, Node* tangent) { tangents_[primal] = tangent; }

  Node* of(Node* primal) const {
    const auto found = tangents_.find(primal->current());
    return found == tangents_.end() ? builder_.zero() : found->second;
  }

  // A call whose tangent has been set keeps that one.
  void push_through(NodeSpan calls) {
    for (Node* call : calls) {
      if (tangents_.contains(call)) continue;
      Nodes given;
      for (Node* operand : call->operands()) given.push_back(of(operand));
      if (std::ranges::all_of(given, is_absent)) continue;
      if (!call->primitive()) throw Unsupported("a tangent through this call", call->origin);
      builder_.origin = call->origin;
      Node* tangent = is_control(call) ? through_control(call) : tangent_of(builder_, call, given);
      if (!is_absent(tangent)) set(call, tangent);
    }
  }

 private:
  // Fills in a copy of a body. It takes the tangents of the marked parameters: those of its
  // `carries` straight after them, and the rest last. Gives the tangent of each result.
  Nodes transform_body(Graph* copy, const Flags& has_tangent, size_t carries) {
    const Nodes parameters = copy->parameters;
    const Nodes results = results_of(copy);
    set_results(copy, results);
    const Nodes calls = Manager(copy).calls(copy);
    Tangents inner(copy, recursions_);
    for (size_t i = 0, next = carries; i < parameters.size(); ++i) {
      if (!has_tangent[i]) continue;
      const size_t position = i < carries ? next++ : copy->parameters.size();
      inner.set(parameters[i], insert_parameter(copy, position, parameters[i]->type.sensitivity()));
    }
    inner.push_through(calls);
    Nodes tangents;
    for (Node* result : results) tangents.push_back(inner.of(result));
    return tangents;
  }

  static Graph* copy_of(Graph* body) { return copy_own_calls(body, "jvp_" + body->name); }

  static void add_results(Graph* body, const Nodes& tangents, const Flags& is_returned) {
    Nodes results = results_of(body);
    for (size_t i = 0; i < tangents.size(); ++i) {
      if (is_returned[i]) results.push_back(tangents[i]);
    }
    set_results(body, std::move(results));
  }

  // A carry that starts with no tangent may gain one on any trip.
  Graph* transform_loop(Graph* body, Flags& has_tangent, size_t carries) {
    while (true) {
      Graph* copy = copy_of(body);
      const Nodes tangents = transform_body(copy, has_tangent, carries);
      const Flags before = has_tangent;
      for (size_t i = 0; i < carries; ++i) has_tangent[i] = before[i] || !is_absent(tangents[i]);
      if (has_tangent != before) continue;
      add_results(copy, tangents, has_tangent);
      return copy;
    }
  }

  // Each is registered before it is filled in, so that recursion finds it.
  Graph* transform_function(Graph* body, const Flags& has_tangent, const Flags& is_returned) {
    const auto [entry, is_new] = recursions_.try_emplace({body, has_tangent});
    if (!is_new) return entry->second;
    Graph* copy = entry->second = copy_of(body);
    add_results(copy, transform_body(copy, has_tangent, 0), is_returned);
    return copy;
  }

  // Gives the bodies that a call chooses among, and marks the results to which any gives a tangent.
  std::vector<Graph*> transform_choices(const Node* call, const Flags& has_tangent,
                                        Flags& is_returned) {
    std::vector<Graph*> copies;
    std::vector<Nodes> tangents;
    for (Graph* body : bodies_of(call)) {
      tangents.push_back(transform_body(copies.emplace_back(copy_of(body)), has_tangent, 0));
      for (size_t i = 0; i < is_returned.size(); ++i) {
        if (!is_absent(tangents.back()[i])) is_returned[i] = true;
      }
    }
    for (size_t i = 0; i < copies.size(); ++i) add_results(copies[i], tangents[i], is_returned);
    return copies;
  }

  // Changes the call in place. Its own results keep their positions.
  Node* through_control(Node* call) {
    const Nodes arguments(passed_by(call).begin(), passed_by(call).end());
    const std::vector<Type> results = call->type.elements();
    const size_t carries = call->calls(Op::Loop) ? results.size() : 0;
    Flags has_tangent, is_returned(results.size());
    for (Node* argument : arguments) has_tangent.push_back(!is_absent(of(argument)));

    std::vector<Graph*> bodies = bodies_of(call);
    if (call->calls(Op::Loop)) {
      bodies[0] = transform_loop(bodies[0], has_tangent, carries);
      std::copy_n(has_tangent.begin(), carries, is_returned.begin());
    } else if (call->calls(Op::Invoke)) {
      for (size_t i = 0; i < results.size(); ++i) is_returned[i] = results[i].can_have_gradient();
      bodies[0] = transform_function(bodies[0], has_tangent, is_returned);
    } else {
      bodies = transform_choices(call, has_tangent, is_returned);
    }

    Nodes& inputs = call->inputs;
    for (size_t i = 0; i < bodies.size(); ++i) {
      inputs[first_body(call) + i] = builder_.constant(bodies[i]);
    }
    for (size_t i = 0, next = first_argument(call) + carries; i < arguments.size(); ++i) {
      if (!has_tangent[i]) continue;
      const size_t position = i < carries ? next++ : inputs.size();
      inputs.insert(inputs.begin() + static_cast<ptrdiff_t>(position), of(arguments[i]));
    }
    Nodes tangents(results.size(), builder_.zero());
    for (size_t i = 0; i < results.size(); ++i) {
      if (!is_returned[i]) continue;
      add_result_type(call, results[i].sensitivity());
      tangents[i] = builder_.item(call, call->type.elements().size() - 1);
    }
    return builder_.tuple(std::move(tangents));
  }

  Builder builder_;
  Recursions& recursions_;
  NodeMap tangents_;
};

Node* expand(const Node* request, Nodes slice) {
  const Builder builder(request->graph, request->origin);
  std::erase_if(slice, [&](const Node* call) { return call->graph != request->graph; });
  Recursions recursions;
  Tangents tangents(request->graph, recursions);
  const Nodes xs = builder.items(request->operand(1));
  const Nodes given = builder.items(request->operand(2));
  for (size_t i = 0; i < xs.size(); ++i) {
    if (xs[i]->graph != request->graph) {
      throw Unsupported("a tangent that is read in a branch or loop", request->origin);
    }
    tangents.set(xs[i], given.at(i));
  }
  tangents.push_through(slice);
  Nodes found = builder.items(request->operand(0));
  for (Node*& y : found) y = tangents.of(y);
  return builder.tuple(std::move(found));
}

bool are_lifted(const Nodes& calls, const Manager& manager) {
  const auto is_closed = [&](const Graph* body) {
    return !manager.contains(body) || manager.free_variables(body).empty();
  };
  return std::ranges::all_of(
      calls, [&](const Node* call) { return std::ranges::all_of(bodies_of(call), is_closed); });
}

}  // namespace

bool expand_jvps(Graph* root) {
  const Manager manager(root);
  std::vector<std::pair<Node*, Nodes>> ready;
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      std::optional<Nodes> slice = call->calls(Op::Jvp) ? ready_slice(call, manager) : std::nullopt;
      if (slice && are_lifted(*slice, manager)) ready.emplace_back(call, std::move(*slice));
    }
  }
  // Only now, since an expansion changes the control calls that the manager describes.
  for (auto& [request, slice] : ready) request->replacement = expand(request, std::move(slice));
  return !ready.empty();
}

}  // namespace anf
