#include "lower/loop/sharing.h"

#include <algorithm>
#include <map>

#include "lower/loop/frame.h"
#include "ops/aliasing.h"
#include "ops/control.h"

namespace anf::vm::loop {
namespace {

// Whether the tensor, or an entry of the list, may reach the user as it is.
bool is_seen(const Manager& manager, const Node* node) {
  const bool is_list = node->type.is(Kind::List);
  if (node->pinned && !is_list) return true;
  return std::ranges::any_of(manager.uses(node), [&](const Use& use) {
    if (!use.user) return false;
    const bool leaves_body = use.user == node->graph->output && node->graph != manager.graphs()[0];
    if (leaves_body || is_control(use.user)) return !is_list;
    const bool passes_it_on =
        aliased(use.user) == node || use.user->calls(Op::ListGet) || use.user->calls(Op::GetItem);
    return passes_it_on && is_seen(manager, use.user);
  });
}

std::vector<size_t> results_seen(const Manager& manager, const Graph* body) {
  std::vector<size_t> seen;
  for (const Graph* graph : manager.graphs()) {
    for (const Node* call : manager.calls(graph)) {
      if (!call->calls(Op::Loop) || bodies_of(call)[0] != body ||
          call->origin.role == Role::Backward) {
        continue;
      }
      for (const Use& use : manager.uses(call)) {
        if (!use.user || !use.user->calls(Op::GetItem)) throw NoCode("results that leave together");
        if (is_seen(manager, use.user))
          seen.push_back(use.user->operand(1)->type.integer().value());
      }
    }
  }
  return seen;
}

// The parameters and calls whose memory a result of a trip may be, and whether as a view of it.
using Sources = std::map<const Node*, bool>;

Sources sources_of(Graph* body, size_t index);

void add_sources(Node* node, bool is_view, Sources& sources) {
  for (; aliased(node); node = aliased(node)) is_view |= view_call(node) != nullptr;
  const Node* choice = node->calls(Op::GetItem) ? node->operand(0) : nullptr;
  const bool is_new = sources.try_emplace(node, is_view).second;
  if (!is_new && (!is_view || std::exchange(sources[node], true))) return;
  if (!choice || !(chooses_body(choice) || choice->calls(Op::Loop))) return;
  const int64_t index = node->operand(1)->type.integer().value();
  for (Graph* body : bodies_of(choice)) {
    Sources inner;
    if (choice->calls(Op::Loop)) {
      inner = sources_of(body, index);
      inner.try_emplace(body->parameters[index], false);  // It may make no trip.
      for (auto& [source, through_view] : inner) through_view |= is_view;
    } else {
      add_sources(results_of(body)[index], is_view, inner);
    }
    for (const auto& [source, through_view] : inner) {
      const auto parameter = std::ranges::find(body->parameters, source);
      if (parameter == body->parameters.end()) {
        sources[source] |= through_view;
      } else {
        add_sources(passed_by(choice)[parameter - body->parameters.begin()], through_view, sources);
      }
    }
  }
}

// The same, after any count of trips. A carry that is handed on adds the sources of its last value.
Sources sources_of(Graph* body, size_t index) {
  const Nodes results = results_of(body);
  Sources sources;
  add_sources(results[index], false, sources);
  for (Sources before; std::exchange(before, sources) != sources;) {
    for (size_t i = 0; i < results.size(); ++i) {
      const auto found = before.find(body->parameters[i]);
      if (found != before.end()) add_sources(results[i], found->second, sources);
    }
  }
  return sources;
}

}  // namespace

void find_sharing(Graph* body, const Manager& manager, NativeLoop& plan) {
  using Sort = NativeLoop::Parameter::Sort;
  const auto refuse = [] { throw NoCode("a result that may be a view of another tensor"); };
  std::map<size_t, Sources> seen;
  for (const size_t i : results_seen(manager, body)) {
    if (plan.parameters[i].sort == Sort::GrownList) refuse();
    if (plan.parameters[i].sort == Sort::Carry) seen[i] = sources_of(body, i);
  }
  for (const auto& [i, sources] : seen) {
    for (size_t j = 0; j < body->parameters.size(); ++j) {
      const auto found = sources.find(body->parameters[j]);
      if (found == sources.end()) continue;
      if (found->second) refuse();
      plan.twins.push_back({i, j, false});
    }
    for (const auto& [j, others] : seen) {
      bool may_share = false;
      for (const auto& [source, is_view] : sources) {
        const auto found = j < i ? others.find(source) : others.end();
        if (found != others.end() && (is_view || found->second)) refuse();
        may_share |= found != others.end();
      }
      if (may_share) plan.twins.push_back({i, j, true});
    }
  }
}

}  // namespace anf::vm::loop
