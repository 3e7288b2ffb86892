#include "pipeline/segment.h"

#include <algorithm>

#include "ir/clone.h"
#include "ops/control.h"
#include "opt/passes.h"
#include "pipeline/segment_saving.h"

namespace anf {
namespace {

bool reads_outer_size(const Node* call) {
  return call->calls(Op::Size) && call->operand(0)->graph != call->graph &&
         call->operand(1)->type.integer();
}

// The results that get no dout now but may at the next order, since backward reads one of their
// call's: the vectors of an SVD that was taken for its values. Their rule then reads more.
Nodes late_results(const Forward& forward, const SegmentCalls& segment, Graph* backward) {
  NodeSet fed(segment.outputs.begin(), segment.outputs.end());
  for (const Node* call : segment.calls) {
    for (const Node* operand : flat_operands(call)) fed.insert(operand);
  }
  const Manager manager(backward);
  const Nodes& free = manager.free_variables(backward);
  const NodeSet read(free.begin(), free.end());
  Nodes late;
  NodeSet sources;
  for (Node* call : segment.calls) {
    if (!call->calls(Op::GetItem) || !forward.active.contains(call) || fed.contains(call)) continue;
    late.push_back(call);
    if (read.contains(call)) sources.insert(call->operand(0));
  }
  std::erase_if(late, [&](const Node* call) { return !sources.contains(call->operand(0)); });
  return late;
}

}  // namespace

Segment::Segment(const Forward& forward, SegmentCalls calls)
    : name_(forward.graph->name + "_backward"),
      controls_(forward.controls),
      calls_(std::move(calls)),
      visible_outputs_(calls_.outputs.size()) {
  // Backward must not read what an input was made from, as t(t(x)) would: that has no edge here.
  for (Node* input : inputs()) input->pinned |= input->is_call();
  Module scratch(forward.graph->module->host());
  Graph* graph = pull(usual_douts(), std::vector(inputs().size(), true), scratch);
  if (const Nodes late = late_results(forward, calls_, graph); !late.empty()) {
    std::vector<Type> douts = usual_douts();
    for (const Node* result : late) douts.push_back(result->type.sensitivity().not_zero());
    calls_.outputs.insert(calls_.outputs.end(), late.begin(), late.end());
    graph = pull(douts, std::vector(inputs().size(), true), scratch);
    calls_.outputs.resize(visible_outputs_);
  }

  // Sizes are read in forward, so that no tensor is kept for its size alone.
  const Manager manager(graph);
  for (const Node* call : manager.calls(graph)) {
    if (reads_outer_size(call))
      add_size(call->operand(0), call->operand(1)->type.integer().value());
    is_covered_ &= !call->calls(Op::Callback) && !call->calls(Op::Fail);
  }
  // Another call may lack a dout for one of several results, and need zeros of its size.
  for (Node* call : calls_.calls) {
    const TensorType* type = call->calls(Op::GetItem) ? call->type.tensor() : nullptr;
    for (int64_t d = 0; type && d < type->rank(); ++d) {
      if (type->sizes[d].is_unknown()) add_size(call, d);
    }
  }
  read_sizes_from_forward(graph);

  // Backward binds its symbols from these ints.
  for (const Symbol& symbol : forward.symbols) {
    Node* value = forward.graph->module->constant(Size(symbol));
    saved_.push_back({value, value});
  }
  NodeSet sizes;
  for (auto [key, size] : sizes_) {
    sizes.insert(size);
    saved_.push_back({size, size});
  }
  const NodeSet own(calls_.calls.begin(), calls_.calls.end());
  std::unordered_map<const Node*, std::pair<Saved::History, size_t>> edges;
  for (size_t i = 0; i < inputs().size(); ++i) edges[inputs()[i]] = {Saved::History::Input, i};
  for (size_t i = 0; i < outputs().size(); ++i) edges[outputs()[i]] = {Saved::History::Output, i};
  for (auto [node, needs_copy, may_change, is_copy_cheap] :
       saved_by_segment(forward, calls_, graph)) {
    if (sizes.contains(node)) continue;
    if (Controls::is_rebuilt(node)) {
      edges[node] = {Saved::History::Replayed, 0};
    } else if (own.contains(node) && forward.active.contains(node) && !edges.contains(node)) {
      edges[node] = {Saved::History::Output, outputs().size()};
      calls_.outputs.push_back(node);
    }
    Node* value = needs_copy ? Builder(forward.graph, node->origin).call("clone", {node}) : node;
    saved_.push_back(
        {node, value, edges[node].first, edges[node].second, may_change, is_copy_cheap});
  }
}

std::vector<Type> Segment::usual_douts() const {
  std::vector<Type> douts(outputs().size(), Kind::Zero);
  for (size_t i = 0; i < visible_outputs_; ++i)
    douts[i] = outputs()[i]->type.sensitivity().not_zero();
  return douts;
}

Graph* Segment::apply_rules(std::span<const Type> douts, const std::vector<bool>& wanted,
                            Module& into) const {
  const Builder builder(into.add_graph(name_));
  std::vector<Seed> seeds;
  for (size_t i = 0; i < douts.size(); ++i) {
    if (!douts[i].is(Kind::Zero))
      seeds.push_back({outputs()[i], builder.graph->add_parameter("dout", douts[i])});
  }
  Nodes wrt;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) wrt.push_back(inputs()[i]);
  }
  const Nodes found = controls_->k().pull_back(builder, calls_.calls, seeds, wrt);
  Nodes gradients;
  size_t next = 0;
  for (const bool is_wanted : wanted)
    gradients.push_back(is_wanted ? found[next++] : builder.zero());
  builder.graph->output = builder.tuple(std::move(gradients));
  return builder.graph;
}

Graph* Segment::pull(std::span<const Type> douts, const std::vector<bool>& wanted,
                     Module& into) const {
  Graph* graph = apply_rules(douts, wanted, into);
  optimize(graph);
  return graph;
}

void Segment::add_size(Node* tensor, int64_t dim) {
  Node*& size = sizes_[{tensor->id, dim}];
  const Builder builder(tensor->graph, tensor->origin);
  if (!size) size = builder.call(Op::Size, {tensor, builder.constant(dim)});
}

void Segment::read_sizes_from_forward(Graph* graph) const {
  if (sizes_.empty()) return;
  const Manager manager(graph);
  for (Node* call : manager.calls(graph)) {
    if (!reads_outer_size(call)) continue;
    const auto found =
        sizes_.find({call->operand(0)->id, call->operand(1)->type.integer().value()});
    if (found != sizes_.end()) call->replacement = found->second;
  }
}

// Turns the free variables into parameters, or into copies of the calls that give them.
void Segment::close(Graph* graph, bool replays) const {
  const Nodes douts = std::exchange(graph->parameters, {});
  NodeMap local;
  for (const Saved& entry : saved_) {
    if (replays && entry.history == Saved::History::Replayed) continue;
    local[entry.original] = graph->add_parameter(entry.original->name, entry.value->type);
  }
  graph->parameters.insert(graph->parameters.end(), douts.begin(), douts.end());

  const Manager manager(graph);
  Nodes todo = manager.calls(graph);
  const auto localize = [&](Node*& node) {
    if (node->is_constant() || node->graph == graph) return;
    Node*& copy = local[node];
    if (!copy && is_control(node)) {
      copy = controls_->replay(node, graph, todo);
    } else if (!copy) {
      if (!node->primitive() || node->primitive()->has_effect || node->calls(Op::WithRule)) {
        throw Error("this gradient needs a value that forward had no reason to save", node->origin);
      }
      copy = todo.emplace_back(copy_call(node, graph, node->inputs));
      copy->origin.order = INT64_MAX;  // Computed only when its first reader is.
      copy->origin.role = Role::Backward;
    }
    node = copy;
  };
  localize(graph->output);
  while (!todo.empty()) {
    Node* call = todo.back();
    todo.pop_back();
    for (Node*& input : call->inputs) localize(input = input->current());
  }
}

Graph* Segment::backward(std::span<const Type> douts, const std::vector<bool>& wanted, Module& into,
                         bool create_graph) const {
  Module scratch(into.host());
  Graph* graph = pull(douts, wanted, scratch);
  read_sizes_from_forward(graph);
  close(graph, create_graph);
  optimize(graph);
  return clone(graph, into);  // Leaves behind what the optimiser made and dropped.
}

}  // namespace anf
