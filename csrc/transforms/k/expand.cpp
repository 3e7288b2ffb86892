#include "transforms/k/expand.h"

#include <algorithm>
#include <ranges>

#include "composite/sensitivity.h"
#include "ir/manager.h"
#include "ops/infer.h"
#include "opt/passes.h"
#include "transforms/k/k_transform.h"
#include "transforms/k/pullback.h"
#include "transforms/k/taping.h"
#include "transforms/rules/fit.h"

namespace anf {
namespace {

bool is_request(const Node* call) { return call->calls(Op::J) || call->calls(Op::Grad); }

bool has_request(Graph* function) {
  const Manager manager(function);
  return std::ranges::any_of(manager.graphs(), [&](const Graph* graph) {
    return std::ranges::any_of(manager.calls(graph), is_request);
  });
}

// J(f, args, weights) => (out, dout -> (Tail(all), all[0][weights])), where all = bprop(dout)
Node* expand_j(KTransform& k, const Node* call) {
  const Builder builder(call->graph, call->origin);
  const Nodes weights = builder.items(call->operand(2));
  Graph* transformed = k.transform(call->operand(0)->as_graph(), weights);
  const Type out = call->type.elements()[0];
  Node* pair = builder.apply(builder.constant(transformed), builder.items(call->operand(1)),
                             Type::tuple({out, Kind::Function}));

  const Builder back(call->graph->module->add_graph("pullback"), call->origin);
  std::vector<Type> slots = call->operand(1)->type.elements();
  slots.insert(slots.begin(), Kind::Function);
  Nodes all = back.items(back.apply(builder.item(pair, 1),
                                    {back.graph->add_parameter("dout", out.sensitivity())},
                                    gradient_types(Type::tuple(std::move(slots)))));
  Nodes dweights;
  for (const Node* weight : weights) dweights.push_back(k.read_env(back, all[0], weight));
  back.graph->output = back.tuple({back.tuple({all.begin() + 1, all.end()}), back.tuple(dweights)});
  return builder.tuple({builder.item(pair, 0), builder.constant(back.graph)});
}

// What runs before a call: in its own graph, and in those that enclose it.
Nodes calls_before(const Node* call, const Manager& manager) {
  Nodes earlier;
  for (const Node* at = call; at;) {
    const Nodes& calls = manager.calls(at->graph);
    earlier.insert(earlier.begin(), calls.begin(), std::ranges::find(calls, at));
    if (manager.free_variables(at->graph).empty()) break;
    // The first mention that the manager found is outside any recursion.
    at = manager.uses(at->graph->module->constant(at->graph))[0].user;
  }
  return earlier;
}

// The calls, out of `calls`, that these nodes are computed from.
Nodes leading_to(NodeSpan ends, const Nodes& calls, const Manager& manager) {
  NodeSet needed(ends.begin(), ends.end());
  for (const Node* call : std::views::reverse(calls)) {
    if (!needed.contains(call)) continue;
    needed.insert(call->inputs.begin(), call->inputs.end());
    for (const Graph* body : bodies_of(call)) {
      if (!manager.contains(body)) continue;
      needed.insert(manager.free_variables(body).begin(), manager.free_variables(body).end());
    }
  }
  Nodes slice = calls;
  // Reads of results stay, since a rule may want one that `ends` does not.
  std::erase_if(slice, [&](const Node* call) {
    const bool is_read = call->calls(Op::GetItem) && needed.contains(call->operand(0));
    return !needed.contains(call) && !is_read;
  });
  return slice;
}

// grad(ys, xs, douts) differentiates the slice of the program from xs to ys.
Node* expand_grad(const Node* call, const Nodes& slice) {
  const Builder builder(call->graph, call->origin);
  const Nodes ys = builder.items(call->operand(0));
  const Nodes douts = builder.items(call->operand(2));
  std::vector<Seed> seeds;
  for (size_t i = 0; i < ys.size(); ++i) {
    Node* dout = douts.at(i)->type.is(Kind::None)
                     ? ones_like()->emit(builder, Nodes{ys[i]})
                     : fit({builder, douts[i]}, {builder, ys[i]}).node();
    seeds.push_back({ys[i], dout});
  }
  const Nodes xs = builder.items(call->operand(1));
  Tapes tapes;
  tapes.record(slice, active_nodes(slice, xs));
  return builder.tuple(pull_back(builder, slice, seeds, xs, &tapes));
}

}  // namespace

bool expand_gradients(Graph* root) {
  const Manager manager(root);
  KTransform k(*root->module);
  std::vector<std::pair<Node*, Node*>> expansions;
  const Node* stuck = nullptr;
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      if (!is_request(call)) continue;
      stuck = call;
      if (call->calls(Op::Grad)) {
        const Nodes slice = leading_to(call->operands(), calls_before(call, manager), manager);
        const auto is_pending = [](const Node* earlier) {
          return is_request(earlier) || find_inside(earlier, is_request);
        };
        if (std::ranges::none_of(slice, is_pending)) {
          expansions.emplace_back(call, expand_grad(call, slice));
        }
      } else if (Graph* function = call->operand(0)->as_graph();
                 function && call->type.is(Kind::Tuple) && !has_request(function)) {
        expansions.emplace_back(call, expand_j(k, call));
      }
    }
  }
  if (stuck && expansions.empty()) {
    throw Unsupported("a gradient of a function that is chosen at run time, or needs its own",
                      stuck->origin);
  }
  // Only now, so that every expansion saw the graph that the manager describes.
  for (auto [call, replacement] : expansions) call->replacement = replacement;
  return stuck != nullptr;
}

void differentiate(Graph* root) {
  // The gradient that a body waits for may turn out to be dead, and so never be expanded.
  for (bool goes_on = true; goes_on;) {
    const bool waits = lift_bodies(root);
    optimize(root);
    if (name_sizes(root)) optimize(root);
    goes_on = expand_gradients(root) || waits;
  }
}

}  // namespace anf
