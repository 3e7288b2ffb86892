#include "transforms/k/taping.h"

#include <algorithm>

#include "ir/clone.h"
#include "ops/aliasing.h"
#include "ops/control.h"
#include "ops/infer.h"
#include "ops/updates.h"
#include "transforms/k/pullback.h"

namespace anf {
namespace {

Type tape_type() { return Type(Kind::List).or_zero(); }

// A copy of the graph's own calls, which mentions the same bodies.
Graph* copy_body(Graph* body) {
  Graph* copy = body->module->add_graph("K_" + body->name);
  Nodes arguments = {body->module->constant(body)};
  for (const Node* parameter : body->parameters) {
    arguments.push_back(copy->add_parameter(parameter->name, parameter->type));
  }
  const Manager manager(body);
  NodeMap copies;
  for (size_t i = 0; i < body->parameters.size(); ++i)
    copies[body->parameters[i]] = arguments[i + 1];
  const auto map = [&](Node* node) { return node->is_constant() ? node : copies.at(node); };
  for (const Node* call : manager.calls(body)) {
    Nodes inputs = call->inputs;
    std::ranges::transform(inputs, inputs.begin(), map);
    copies[call] = copy_call(call, copy, std::move(inputs));
  }
  copy->output = map(body->output);
  return copy;
}

// Computing these again costs less than a place on the tape.
bool is_free(const Node* node) {
  return node->calls(Op::Tuple) || view_call(node) || node->calls("full") ||
         node->calls(Op::Stop) || node->calls(Op::Attach);
}

// Builds the backward of one body, and makes the body return its tape.
class BodyTaper {
 public:
  BodyTaper(Graph* forward, Graph* backward, const std::vector<bool>& is_active, bool is_loop)
      : forward_(forward),
        builder_(backward),
        is_active_(is_active),
        results_(results_of(forward)),
        carries_(is_loop ? results_.size() : 0) {}

  // Backward takes (go, position)? (douts...) (sums...) tape (arguments...), and gives what it
  // takes before the tape, if it is a loop's, or else the sums.
  void run(Tapes& tapes, std::vector<bool>& is_read) {
    Graph* backward = builder_.graph;
    if (carries_ > 0) {
      backward->add_parameter("go", Kind::Bool);
      backward->add_parameter("position", Kind::Int);
    }
    std::vector<Seed> seeds;
    for (Node* result : results_) {
      seeds.push_back({result, backward->add_parameter("dout", result->type.sensitivity())});
    }
    const Nodes& parameters = forward_->parameters;
    for (size_t i = carries_; i < parameters.size(); ++i) {
      Node* sum = backward->add_parameter("sum", parameters[i]->type.sensitivity());
      if (is_active_[i]) seeds.push_back({parameters[i], sum});
    }
    // A carry's gradient has the type of the parameter, which covers the first trip too.
    for (size_t i = 0; i < carries_; ++i) seeds[i].dout->type = parameters[i]->type.sensitivity();
    Node* tape = backward->add_parameter("tape", tape_type());
    for (size_t i = carries_; i < parameters.size(); ++i) {
      local_[parameters[i]] = backward->add_parameter(parameters[i]->name, parameters[i]->type);
    }

    Nodes gradients = differentiate(tapes, seeds);
    set_results(backward, std::move(gradients));
    close(is_read);
    read_tape(tape);
    write_tape();
  }

 private:
  Nodes differentiate(Tapes& tapes, std::span<const Seed> seeds) {
    Nodes sources;
    for (size_t i = 0; i < is_active_.size(); ++i) {
      if (is_active_[i]) sources.push_back(forward_->parameters[i]);
    }
    set_results(forward_, results_);
    const Nodes calls = Manager(forward_).calls(forward_);
    for (const Node* call : calls) {
      for (Node* operand : updated_by(call)) updated_.insert({memory_owner(operand), call});
    }
    tapes.record(calls, active_nodes(calls, sources));
    const Nodes found = pull_back(builder_, calls, seeds, sources, &tapes);
    Nodes gradients;
    size_t next = 0;
    for (const bool is_active : is_active_) {
      gradients.push_back(is_active ? found[next++] : builder_.zero());
    }
    return gradients;
  }

  Node* save(Node* node) {
    saved_.push_back(node);
    return holes_.emplace_back(forward_->module->add_hole(node->type));
  }

  // A tape that held such a view would make each update copy the whole tensor.
  bool is_part_of_updated(Node* node) const {
    if (!node->type.tensor() || !is_part(node)) return false;
    const Node* owner = memory_owner(node);
    return updated_.contains(owner) ||
           (owner->calls(Op::GetItem) && updated_.contains(owner->operand(0)));
  }

  // What reads one result or one size of a forward value is saved in place of that value.
  bool is_part_of_forward(const Node* call) const {
    return (call->calls(Op::GetItem) || call->calls(Op::Size)) &&
           call->operand(0)->graph == forward_ && call->operand(1)->is_constant() &&
           !(call->calls(Op::GetItem) && is_free(call->operand(0)));
  }

  // Replaces each of forward's values that backward reads: by an argument, a copy of its call, or a
  // hole for a place on the tape.
  void close(std::vector<bool>& is_read) {
    Graph* backward = builder_.graph;
    Nodes todo;
    NodeSet seen;
    const auto localize = [&](Node*& node) {
      node = node->current();
      if (!node->graph) return;  // A constant, or a hole.
      if (node->graph == backward) {
        if (node->is_call() && seen.insert(node).second) todo.push_back(node);
        return;
      }
      const auto position = std::ranges::find(forward_->parameters, node);
      if (position != forward_->parameters.end())
        is_read[position - forward_->parameters.begin()] = true;
      Node*& local = local_[node];
      if (!local && is_part_of_updated(node)) {
        Node* copy = Builder(forward_, node->origin).call("clone", {node});
        copy->pinned = true;
        local = save(copy);
      } else if (!local && is_free(node)) {
        local = todo.emplace_back(copy_call(node, backward, node->inputs));
        local->origin.order = INT64_MAX;  // Computed only when its first reader is.
        local->pinned = false;
      } else if (!local) {
        local = save(node);
      }
      node = local;
    };
    localize(backward->output);
    while (!todo.empty()) {
      Node* call = todo.back();
      todo.pop_back();
      if (is_part_of_forward(call)) {
        call->replacement = save(copy_call(call, forward_, call->inputs));
        continue;
      }
      for (Node*& input : call->inputs) localize(input);
    }
  }

  void read_tape(Node* tape) {
    Graph* backward = builder_.graph;
    // The tape's length counts the trips, so each must add something that can't turn out to be
    // zero.
    const auto may_vanish = [](const Node* node) { return node->type.maybe_zero(); };
    if (carries_ > 0 && std::ranges::all_of(saved_, may_vanish)) save(builder_.constant(true));
    Node* count = builder_.constant(static_cast<int64_t>(saved_.size()));
    Node* position = builder_.constant(0);
    if (carries_ > 0) {
      position = builder_.call("num.sub", {backward->parameters[1], count});
      Nodes results = results_of(backward);
      results.insert(results.begin(),
                     {builder_.call("num.lt", {builder_.constant(0), position}), position});
      set_results(backward, std::move(results));
    }
    if (saved_.empty()) return;
    Node* entries =
        builder_.call(Op::ListGet, {tape, position, count}, Type::tuple(types_of(saved_)));
    for (size_t i = 0; i < holes_.size(); ++i) holes_[i]->replacement = builder_.item(entries, i);
  }

  void write_tape() {
    const Builder last(forward_, {.order = INT64_MAX});
    Node* tape = carries_ > 0 ? insert_parameter(forward_, carries_, tape_type()) : last.zero();
    Nodes operands = {tape, last.call(Op::ListSize, {tape})};
    operands.insert(operands.end(), saved_.begin(), saved_.end());
    results_.push_back(last.call(Op::ListAdd, std::move(operands)));
    set_results(forward_, results_);
  }

  Graph* forward_;
  Builder builder_;
  const std::vector<bool>& is_active_;
  Nodes results_;
  size_t carries_;
  NodeSet updated_;  // What the body changes a part of, and the calls that do so.
  NodeMap local_;
  Nodes saved_;
  Nodes holes_;
};

}  // namespace

const Tapes::Taped& Tapes::tape(const Node* call, std::vector<bool> is_active) {
  const std::vector<Graph*> bodies = bodies_of(call);
  const auto [entry, is_new] = bodies_.try_emplace({bodies[0], is_active});
  Taped& taped = entry->second;
  if (!is_new) return taped;

  // Registered before it is filled in, so that recursion finds it. Until then it reads everything.
  const size_t count = is_active.size();
  taped = {std::move(is_active), std::vector(count, true)};
  for (Graph* body : bodies) {
    taped.forward.push_back(copy_body(body));
    taped.backward.push_back(body->module->add_graph("back_" + body->name));
    taped.backward.back()->output = body->module->constant(None{});
  }
  std::vector<bool> is_read(count);
  for (size_t i = 0; i < bodies.size(); ++i) {
    BodyTaper(taped.forward[i], taped.backward[i], taped.is_active, call->calls(Op::Loop))
        .run(*this, is_read);
  }
  taped.is_read = std::move(is_read);
  return taped;
}

void Tapes::record(NodeSpan calls, const NodeSet& active) {
  for (Node* call : calls) {
    if (!is_control(call) || !active.contains(call)) continue;
    const size_t carries = call->calls(Op::Loop) ? call->type.elements().size() : 0;
    std::vector<bool> is_active;
    for (Node* argument : passed_by(call)) {
      is_active.push_back(active.contains(argument->current()));
    }
    if (carries > 0) {
      // A carry that starts with no gradient may gain one on any trip.
      std::copy_n(active_results(call, is_active).begin(), carries, is_active.begin());
    }
    const Taped& taped = *(calls_[call] = &tape(call, std::move(is_active)));
    Module& module = *call->graph->module;
    for (size_t i = 0; i < taped.forward.size(); ++i) {
      call->inputs[first_body(call) + i] = module.constant(taped.forward[i]);
    }
    if (carries > 0) {
      const auto position = static_cast<ptrdiff_t>(first_argument(call) + carries);
      call->inputs.insert(call->inputs.begin() + position, module.constant(Zero{}));
    }
    add_result_type(call, tape_type());
  }
}

void Tapes::pull_back(const Builder& builder, const Node* call, Node* out, Node* dout,
                      Adjoints& adjoints) const {
  const Taped& taped = *calls_.at(call);
  const size_t results = call->type.elements().size() - 1;
  const size_t carries = call->calls(Op::Loop) ? results : 0;
  Nodes arguments;
  for (Node* argument : passed_by(call)) arguments.push_back(argument->current());
  if (carries > 0) arguments.erase(arguments.begin() + static_cast<ptrdiff_t>(carries));
  Node* tape = builder.item(out, results);

  Nodes operands(call->inputs.begin() + 1,
                 call->inputs.begin() + static_cast<ptrdiff_t>(first_body(call)));
  Module& module = *builder.graph->module;
  for (Graph* body : taped.backward) {
    // The optimiser will edit it, which it must not do to another module's graph.
    operands.push_back(module.constant(body->module == &module ? body : clone(body, module)));
  }
  std::vector<Type> types;
  if (carries > 0) {
    Node* size = builder.call(Op::ListSize, {tape});
    operands.insert(operands.end(), {builder.call("num.lt", {builder.constant(0), size}), size});
    types = {Kind::Bool, Kind::Int};
  }
  const size_t first_gradient = types.size();
  for (size_t i = 0; i < results; ++i) operands.push_back(builder.item(dout, i));
  for (size_t i = 0; i < arguments.size(); ++i) {
    types.push_back((i < carries ? call->type.elements()[i] : arguments[i]->type).sensitivity());
    if (i < carries) continue;
    operands.push_back(taped.is_active[i] ? adjoints.take(arguments[i]) : builder.zero());
  }
  operands.push_back(tape);
  for (size_t i = carries; i < arguments.size(); ++i) {
    operands.push_back(taped.is_read[i] ? arguments[i] : builder.zero());
  }

  Node* gradients = builder.call(call->primitive(), operands, Type::tuple(std::move(types)));
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!taped.is_active[i] || arguments[i]->is_constant()) continue;
    adjoints.credit(arguments[i], builder.item(gradients, first_gradient + i));
  }
}

}  // namespace anf
