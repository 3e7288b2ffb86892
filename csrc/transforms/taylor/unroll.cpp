#include "transforms/taylor/unroll.h"

#include <algorithm>

#include "ops/control.h"
#include "ops/expr.h"
#include "ops/shapes.h"
#include "opt/passes.h"
#include "opt/rewrite.h"
#include "transforms/taylor/algebra.h"

namespace anf::taylor {
namespace {

constexpr size_t kMostUnrolledCalls = 40'000;

// The entries of a list that was built by appending at known positions.
std::optional<Nodes> entries_of(const Node* list) {
  std::vector<const Node*> appends;
  for (; list->calls(Op::ListAdd); list = list->operand(0)) appends.push_back(list);
  if (appends.empty() || !list->type.is(Kind::Zero)) return std::nullopt;
  Nodes entries;
  for (auto append = appends.rbegin(); append != appends.rend(); ++append) {
    if ((*append)->operand(1)->type.integer() != std::ssize(entries)) return std::nullopt;
    for (Node* entry : (*append)->operands().subspan(2)) {
      if (entry->current()->type.maybe_zero()) return std::nullopt;
      entries.push_back(entry->current());
    }
  }
  return entries;
}

// list_size, list_get and list_stack of such a list  =>  its length, an entry, a stack
Node* read_known_list(const Builder& builder, Node* call) {
  const bool reads =
      call->calls(Op::ListSize) || call->calls(Op::ListGet) || call->calls(Op::ListStack);
  const std::optional<Nodes> entries = reads ? entries_of(call->operand(0)) : std::nullopt;
  if (!entries) return nullptr;
  if (call->calls(Op::ListSize)) return builder.constant(static_cast<int64_t>(entries->size()));
  if (call->calls(Op::ListStack)) {
    return builder.call("stack", {builder.tuple(*entries), call->operand(1)});
  }
  const int64_t first = call->operand(1)->type.integer().value_or(-1);
  const int64_t count = call->operand(2)->type.integer().value_or(-1);
  if (first < 0 || count < 0 || first + count > std::ssize(*entries)) return nullptr;
  return builder.tuple({entries->begin() + first, entries->begin() + first + count});
}

// exit(true, ...)  =>  none
Node* drop_passed_check(const Builder& builder, Node* call) {
  const Value* passes = call->calls(Op::Exit) ? call->operand(0)->type.constant() : nullptr;
  return passes && passes->number().value_or(0) != 0 ? builder.constant(None{}) : nullptr;
}

// stack(terms, 0).sum(0) puts the rows second. The sum of the terms leaves them first.
void add_stacked_terms(Graph* root) {
  const Manager manager(root);
  for (Node* call : manager.calls(root)) {
    const Node* stack = call->calls("sum.dim_IntList") ? match(call->operand(0), "stack") : nullptr;
    const TensorType* type = stack ? stack->type.tensor() : nullptr;
    if (!type || !stack->operand(0)->calls(Op::Tuple) || !call->type.tensor() ||
        !is_float_or_double(type->dtype) || call->type.tensor()->dtype != type->dtype ||
        !call->type.tensor()->is_contiguous() || call->type.tensor()->rank() != type->rank() - 1) {
      continue;
    }
    const std::vector<Type>& dims = call->operand(1)->type.elements();
    if (dims.size() != 1 || wrap_dim(dims[0], type->rank()) != 0 ||
        wrap_dim(stack->operand(1)->type, type->rank()) != 0) {
      continue;
    }
    const Builder builder(root, call->origin);
    std::optional<Expr> total;
    for (const Expr& term : Expr(builder, stack->operand(0)).elements()) {
      total = total ? *total + cast(term, type->dtype) : cast(term, type->dtype);
    }
    call->replacement = total.value().call("clone", {kContiguous}).node();
    call->replacement->pinned = call->pinned;
  }
}

bool is_worth_unrolling(const Node* loop, const Manager& manager) {
  const Graph* body = bodies_of(loop)[0];
  const auto is_known_list = [](const Node* node) { return entries_of(node).has_value(); };
  bool is_wanted = std::ranges::any_of(manager.free_variables(body), is_known_list);
  for (const Node* call : manager.calls(body)) {
    if (!call->primitive() || std::ranges::any_of(call->inputs, &Node::as_graph)) return false;
    if (!call->calls(Op::Grad)) continue;
    const auto is_outside = [&](const Node* source) { return source->graph != body; };
    const Node* sources = call->operand(1);
    if (!sources->calls(Op::Tuple) || !std::ranges::all_of(sources->operands(), is_outside)) {
      return false;
    }
    is_wanted = true;
  }
  return is_wanted && std::ranges::all_of(manager.uses(loop), [](const Use& use) {
           return use.user && use.user->calls(Op::GetItem) && use.user->operand(1)->is_constant();
         });
}

// The last carries, unless the count of trips is large or not known.
std::optional<Nodes> write_out(const Node* loop, const Manager& manager) {
  Graph* body = bodies_of(loop)[0];
  Nodes arguments(passed_by(loop).begin(), passed_by(loop).end());
  Builder builder(loop->graph);
  for (size_t calls = 0; calls < kMostUnrolledCalls; calls += manager.calls(body).size() + 1) {
    const Value* goes_on = arguments[0]->type.constant();
    if (!goes_on) return std::nullopt;
    if (goes_on->number() == 0) return arguments;
    NodeMap copies;
    for (size_t i = 0; i < arguments.size(); ++i) copies[body->parameters[i]] = arguments[i];
    const auto copy_of = [&](Node* node) { return node->graph == body ? copies.at(node) : node; };
    for (const Node* call : manager.calls(body)) {
      Nodes operands;
      std::ranges::transform(call->operands(), std::back_inserter(operands), copy_of);
      builder.origin = call->origin;
      builder.origin.order = loop->origin.order;
      Node* copy = copies[call] = builder.call(call->primitive(), operands, call->declared);
      if (call->pinned && copy->is_call()) copy->pinned = true;
    }
    std::ranges::copy(builder.items(copy_of(body->output)), arguments.begin());
  }
  return std::nullopt;
}

bool unroll_loops(Graph* root) {
  const Manager manager(root);
  bool has_changed = false;
  for (const Node* loop : manager.calls(root)) {
    if (!loop->calls(Op::Loop) || !is_worth_unrolling(loop, manager)) continue;
    const std::optional<Nodes> carries = write_out(loop, manager);
    if (!carries) continue;
    const Builder builder(root, loop->origin);
    for (const Use& use : manager.uses(loop)) {
      Node* result = carries->at(use.user->operand(1)->type.integer().value());
      // What a loop gives is a tensor of its own, and later views rely on its layout.
      if (const TensorType* type = use.user->type.tensor()) {
        const Expr carry(builder, result);
        result = (type->is_contiguous() ? carry.call("clone", {kContiguous}) : carry.call("clone"))
                     .node();
        result->pinned = use.user->pinned;
      }
      use.user->replacement = result;
    }
    has_changed = true;
  }
  return has_changed;
}

}  // namespace

void unroll_gradient_loops(Graph* root) {
  const std::array<Rewrite, 2> rules = {read_known_list, drop_passed_check};
  optimize(root);
  while (run_pass("unroll_loops", unroll_loops, root)) {
    do {
      optimize(root);
    } while (run_pass("read_known_lists", rewrite, root, rules));
  }
  run_pass("add_stacked_terms", add_stacked_terms, root);
}

}  // namespace anf::taylor
