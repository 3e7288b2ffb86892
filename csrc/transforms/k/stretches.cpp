#include "transforms/k/stretches.h"

#include <algorithm>
#include <ranges>

#include "ir/clone.h"
#include "ops/control.h"
#include "ops/infer.h"
#include "transforms/k/k_transform.h"
#include "transforms/saving.h"

namespace anf {
namespace {

Size bytes_in_list(const Node* entry) {
  constexpr int64_t kUpkeep = 64;
  const TensorType* type = entry->type.tensor();
  if (!type) return kUpkeep;
  const Size bytes = type->numel() * static_cast<int64_t>(c10::elementSize(type->dtype)) + kUpkeep;
  return bytes.is_unknown() ? bytes_of(entry) + kUpkeep : bytes;
}

// What one run of each of the call's bodies would save, apart from the residuals of the calls of
// graphs in it. It is found by applying K to a copy, and is empty if no gradient can pass.
Shape bytes_saved_by(const Node* call) {
  Module scratch(call->graph->module->host());
  Graph* graph = scratch.add_graph("trial");
  Nodes inputs = call->inputs;
  for (Node*& input : inputs) {
    input = input->current();
    if (Graph* body = input->as_graph()) input = scratch.constant(clone(body, scratch));
    if (!input->is_constant()) input = graph->add_parameter("", input->type);
  }
  const Nodes trial = {copy_call(call, graph, std::move(inputs))};
  trial[0]->origin.recompute = 0;
  KTransform k;
  try {
    k.add_residuals(trial, active_nodes(trial, graph->parameters));
  } catch (const Unsupported&) {  // This supposes that every argument needs a gradient.
    return {};
  }
  if (!k.has_residuals(trial[0])) return {};
  Shape sizes;
  for (Graph* body : bodies_of(trial[0])) {
    const Node* append = results_of(body).back();
    Size& total = sizes.emplace_back();
    if (!append->calls(Op::ListAdd)) continue;
    for (Node* entry : append->operands().subspan(2)) total = total + bytes_in_list(entry);
    if (total.is_unknown()) total = Symbol::kUsualValue;
  }
  return sizes;
}

void insert_argument(Node* call, size_t position, Node* argument) {
  call->inputs.insert(
      call->inputs.begin() + static_cast<ptrdiff_t>(first_argument(call) + position), argument);
}

// Gives calls of graphs one more result: how many bytes K will have them save.
class ByteCounter {
 public:
  // A copy of a body with that result, which in a loop is a carry. It saves `own` bytes itself.
  Graph* counting(Graph* body, const Size& own, bool is_loop) {
    Graph* copy = copy_own_calls(body, body->name);
    add_count(copy, own, is_loop);
    return copy;
  }

 private:
  void add_count(Graph* body, const Size& own, bool is_loop) {
    const Builder last(body, {.order = INT64_MAX});
    Nodes results = results_of(body);
    Node* total = last.constant(own);
    for (Node* call : Nodes(Manager(body).calls(body))) {
      if (!is_control(call) || is_checkpointed(call)) continue;
      if (Node* inner = count(call)) total = last.call("num.add", {total, inner});
    }
    if (is_loop) {
      total = last.call("num.add", {insert_parameter(body, results.size(), Kind::Int), total});
    }
    results.push_back(total);
    set_results(body, std::move(results));
  }

  // Null if it saves nothing.
  Node* count(Node* call) {
    const Shape sizes = bytes_saved_by(call);
    if (sizes.empty()) return nullptr;
    const Builder builder(call->graph, call->origin);
    const std::vector<Graph*> bodies = bodies_of(call);
    for (size_t i = 0; i < bodies.size(); ++i) {
      const auto [entry, is_new] = copies_.try_emplace(bodies[i]);
      if (is_new) entry->second = copy_own_calls(bodies[i], bodies[i]->name);
      Graph* copy = entry->second;
      if (is_new) add_count(copy, sizes[i], call->calls(Op::Loop));
      call->inputs[first_body(call) + i] = builder.constant(copy);
    }
    const size_t results = call->type.elements().size();
    if (call->calls(Op::Loop)) insert_argument(call, results, builder.constant(0));
    add_result_type(call, Kind::Int);
    return builder.item(call, results);
  }

  std::unordered_map<const Graph*, Graph*> copies_;  // So that a recursion ends.
};

// The type of a list's entries, if it is a carry that the body appends to and never reads.
std::optional<Type> type_appended(const Manager& manager, const Node* list, const Node* result) {
  if (list == result || manager.uses(result).size() != 1) return std::nullopt;
  Type entries = Kind::Never;
  while (result != list) {
    if (!result->calls(Op::ListAdd)) return std::nullopt;
    const Node* before = result->operand(0);
    const Node* index = result->operand(1);
    if (!index->calls(Op::ListSize) || index->operand(0) != before ||
        manager.uses(index).size() != 1 || manager.uses(before).size() != 2) {
      return std::nullopt;
    }
    for (const Type& type : types_of(result->operands().subspan(2))) entries = entries.join(type);
    result = before;
  }
  return entries.tensor() && !entries.maybe_zero() ? std::optional(entries) : std::nullopt;
}

// `whole`, followed by the entries of `part`.
Node* concatenate(const Builder& outer, Node* whole, Node* part, const Type& entry_type) {
  const Builder inner(outer.graph->module->add_graph("concatenate"), outer.origin);
  Graph* body = inner.graph;
  body->add_parameter("go", Kind::Bool);
  Node* index = body->add_parameter("index", Kind::Int);
  Node* list = body->add_parameter("list", whole->type);
  Node* source = body->add_parameter("part", part->type);
  Node* offset = body->add_parameter("offset", Kind::Int);
  Node* count = body->add_parameter("count", Kind::Int);
  Node* one = inner.constant(1);
  Node* entry =
      inner.item(inner.call(Op::ListGet, {source, index, one}, Type::tuple({entry_type})), 0);
  Node* next = inner.call("num.add", {index, one});
  set_results(body,
              {inner.call("num.lt", {next, count}), next,
               inner.call(Op::ListAdd, {list, inner.call("num.add", {offset, index}), entry})});

  Node* zero = outer.constant(0);
  Node* size = outer.call(Op::ListSize, {part});
  const Nodes operands = {outer.constant(body),
                          outer.call("num.lt", {zero, size}),
                          zero,
                          whole,
                          part,
                          outer.call(Op::ListSize, {whole}),
                          size};
  return outer.item(
      outer.call(Op::Loop, operands, Type::tuple({Kind::Bool, Kind::Int, Kind::List})), 2);
}

class LoopSplitter {
 public:
  LoopSplitter(Node* loop, const Size& trip_bytes)
      : loop_(loop),
        module_(*loop->graph->module),
        body_(bodies_of(loop)[0]),
        carries_(loop->type.elements().size()),
        limited_(limited_body(trip_bytes)) {}

  // The call itself becomes the loop over stretches, so that its readers need no change.
  void run(int64_t budget) {
    const Builder builder(loop_->graph, loop_->origin);
    Nodes arguments(passed_by(loop_).begin(), passed_by(loop_).end());
    Node* first = call_limited(builder, limited_, arguments, builder.constant(budget / 8));
    std::ranges::copy(carries_after(builder, first), arguments.begin());

    Node* replayed = nullptr;
    Graph* stretch = stretch_body(replayed);
    loop_->inputs = {loop_->callee(), module_.constant(stretch)};
    loop_->inputs.insert(loop_->inputs.end(), arguments.begin(), arguments.end());

    const Shape checkpoint = bytes_saved_by(loop_);
    const Builder inside(stretch, {loop_->origin.file, loop_->origin.line});
    Nodes results = results_of(stretch);
    Node* kept = insert_parameter(stretch, carries_, Kind::Int);
    replayed->inputs.back() = inside.call("num.max", {inside.constant(budget / 8 * 3), kept});
    results.push_back(
        inside.call("num.add", {kept, inside.constant(checkpoint.empty() ? 0 : checkpoint[0])}));
    set_results(stretch, std::move(results));
    insert_argument(loop_, carries_, builder.constant(0));
    add_result_type(loop_, Kind::Int);
  }

 private:
  // The body with two more carries, its count of bytes and its own `go`, and a last parameter. It
  // stops once the count has reached that.
  Graph* limited_body(const Size& trip_bytes) const {
    Graph* body = ByteCounter().counting(body_, trip_bytes, true);
    const Builder last(body, {.order = INT64_MAX});
    Nodes results = results_of(body);
    insert_parameter(body, results.size(), Kind::Bool);
    Node* has_room = last.call("num.lt", {results.back(), body->add_parameter("limit", Kind::Int)});
    results.push_back(results[0]);
    results[0] = last.call("num.and", {results[0], has_room});
    set_results(body, std::move(results));
    return body;
  }

  Node* call_limited(const Builder& builder, Graph* body, Nodes operands, Node* limit) const {
    operands.insert(operands.begin() + static_cast<ptrdiff_t>(carries_),
                    {builder.constant(0), operands[0]});
    operands.insert(operands.begin(), builder.constant(body));
    operands.push_back(limit);
    std::vector<Type> types = loop_->type.elements();
    types.insert(types.end(), {Kind::Int, Kind::Bool});
    types[0] = Kind::Bool;
    return builder.call(Op::Loop, std::move(operands), Type::tuple(std::move(types)));
  }

  Nodes carries_after(const Builder& builder, Node* limited) const {
    Nodes carries = builder.items(limited);
    carries[0] = carries.back();
    carries.resize(carries_);
    return carries;
  }

  // Its limit is still to be filled in. A list that only grows starts empty in each stretch, or
  // every checkpoint would hold a copy of it.
  Graph* stretch_body(Node*& replayed) const {
    const Builder builder(module_.add_graph("stretch_" + body_->name),
                          {loop_->origin.file, loop_->origin.line});
    Graph* stretch = builder.graph;
    for (const Node* x : body_->parameters) stretch->add_parameter(x->name, x->type);
    stretch->parameters[0]->type = Kind::Bool;

    const Nodes body_results = results_of(body_);
    const Manager manager(body_);
    Nodes arguments = stretch->parameters;
    std::vector<std::optional<Type>> appended;
    for (size_t i = 0; i < carries_; ++i) {
      appended.push_back(type_appended(manager, body_->parameters[i], body_results[i]));
      if (appended[i]) arguments[i] = builder.zero();
    }
    replayed = call_limited(builder, clone(limited_, module_), arguments, builder.constant(0));
    Nodes results = carries_after(builder, replayed);
    for (size_t i = 0; i < carries_; ++i) {
      if (const std::optional<Type>& type = appended[i]) {
        results[i] = concatenate(builder, stretch->parameters[i], results[i], *type);
      }
    }
    set_results(stretch, std::move(results));
    replayed->origin.recompute = 1;
    return stretch;
  }

  Node* loop_;
  Module& module_;
  Graph* body_;
  size_t carries_;
  Graph* limited_;
};

bool is_ready_for_k(const Node* loop, const Manager& manager) {
  return manager.free_variables(bodies_of(loop)[0]).empty() &&
         !find_inside(loop, [](const Node* call) { return call->calls(Op::Grad); });
}

}  // namespace

Stretches::Stretches(Graph* root, int64_t budget) {
  const Manager manager(root);
  for (const Graph* graph : manager.graphs()) {
    for (const Node* call : manager.calls(graph)) {
      if (call->calls(Op::Loop)) waiting_.insert(call);
    }
  }
  share_ = budget / std::max<int64_t>(static_cast<int64_t>(waiting_.size()), 1);
}

bool Stretches::split_loops(Graph* root) {
  const Manager manager(root);
  bool changed = false;
  // Inner loops come first, since splitting an outer one copies them.
  for (const Graph* graph : std::views::reverse(manager.graphs())) {
    for (Node* call : manager.calls(graph)) {
      if (!waiting_.contains(call) || !is_ready_for_k(call, manager)) continue;
      waiting_.erase(call);
      // A loop that never ends, or never starts, has no such type.
      if (!call->type.is(Kind::Tuple) || !call->type.elements()[0].is(Kind::Bool)) continue;
      const Shape trip_bytes = bytes_saved_by(call);
      if (trip_bytes.empty()) continue;
      LoopSplitter(call, trip_bytes[0]).run(share_);
      changed = true;
    }
  }
  return changed;
}

}  // namespace anf
