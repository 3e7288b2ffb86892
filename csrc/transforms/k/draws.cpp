#include "transforms/k/draws.h"

#include <algorithm>

#include "ops/control.h"

namespace anf {

bool has_draws(const Node* call) {
  const auto repeats = [](const Node* inner) { return inner->calls(Op::RepeatDraws); };
  std::vector<Graph*> bodies = bodies_of(call);
  for (size_t next = 0; next < bodies.size(); ++next) {
    const Manager manager(bodies[next]);
    const Nodes& calls = manager.calls(bodies[next]);
    if (std::ranges::any_of(calls, repeats)) continue;
    for (const Node* inner : calls) {
      if (inner->primitive() && inner->primitive()->happens_once()) return true;
      for (Graph* body : bodies_of(inner)) {
        if (std::ranges::count(bodies, body) == 0) bodies.push_back(body);
      }
    }
  }
  return false;
}

Node*& token_of(Node* call) {
  const auto found =
      std::ranges::find(call->inputs, Kind::Token, [](Node* node) { return node->type.kind(); });
  if (found == call->inputs.end()) {
    throw Unsupported("the gradient of a loop or branch whose backward draws", call->origin);
  }
  return *found;
}

size_t token_result(const Node* call) {
  const std::vector<Type>& results = call->type.elements();
  return std::ranges::find(results, Kind::Token, &Type::kind) - results.begin();
}

KeptDraws keep_draws(Node* call) {
  const Builder builder(call->graph, call->origin);
  Node*& before = token_of(call);
  Node* start = builder.call(Op::KeepDraws, {builder.constant(true), before}, Kind::List);
  before = builder.call(Op::After, {before, start});
  Node* token = builder.item(call, token_result(call));
  Node* list = builder.call(Op::KeepDraws, {builder.constant(false), token}, Kind::List);
  return {list, builder.call(Op::After, {token, list})};
}

RepeatedDraws repeat_draws(Node* call, Node* list, Node* token) {
  const Builder builder(call->graph, call->origin);
  Node* start = builder.call(Op::RepeatDraws, {list, token}, Kind::None);
  token_of(call) = builder.call(Op::After, {token, start});
  Node* after = builder.item(call, token_result(call));
  Node* end = builder.call(Op::RepeatDraws, {builder.constant(None{}), after}, Kind::None);
  return {start, builder.call(Op::After, {after, end})};
}

}  // namespace anf
