#include "transforms/k/body.h"

#include <algorithm>

#include "ir/clone.h"
#include "ops/aliasing.h"
#include "ops/control.h"
#include "ops/elementwise.h"
#include "ops/infer.h"
#include "ops/updates.h"
#include "transforms/saving.h"

namespace anf {
namespace {

// Calls that do no work on elements.
bool is_free(const Node* node) {
  return node->calls(Op::Tuple) || view_call(node) || node->calls("full") ||
         node->calls(Op::Stop) || node->calls(Op::Attach);
}

// What it costs to keep one of a body's values in the list of residuals, or to compute it again.
class ResidualCosts : public SavingCosts {
 public:
  // The parameters from `first_invariant` on are passed to backward anyway.
  ResidualCosts(const Graph* body, NodeSpan calls, size_t first_invariant)
      : invariants_(body->parameters.begin() + static_cast<ptrdiff_t>(first_invariant),
                    body->parameters.end()) {
    for (const Node* call : calls) {
      for (Node* operand : updated_by(call)) updated_.insert({memory_owner(operand), call});
    }
  }

  void note_read(Node* node, const Node* reader) {
    if (!reader || !is_fusible(reader) || view_call(node)) stored_.insert(memory_owner(node));
    if (!node->calls(Op::Tuple)) return;
    for (Node* element : node->operands()) note_read(element->current(), nullptr);
  }

  // A list that held such a view would make each update copy the whole tensor, so it gets a copy.
  bool is_part_of_updated(Node* node) const {
    if (!node->type.tensor() || !is_part(node)) return false;
    const Node* owner = memory_owner(node);
    return updated_.contains(owner) ||
           (owner->calls(Op::GetItem) && updated_.contains(owner->operand(0)));
  }

  int64_t of_saving(Node* node) const override {
    if (invariants_.contains(node)) return 0;
    if (is_free(node) && !is_part_of_updated(node)) return kProhibitive;
    return (kEntryBytes + bytes_of(node)) * (node->origin.recompute != 0 ? kReluctance : 1);
  }

  std::optional<int64_t> of_computing(Node* node) const override {
    if (!node->is_call() || is_part_of_updated(node)) return std::nullopt;
    if (is_free(node)) return 0;
    if (node->calls(Op::Number)) return kEntryBytes / 2;
    if (node->pinned || !node->calls(Op::Aten) || node->primitive()->has_effect ||
        !node->type.tensor()) {
      return std::nullopt;
    }
    if (node->origin.recompute != 0) return 0;
    if (stored_.contains(node) || !node->calls(Family::Elementwise) || !is_fusible(node)) {
      return std::nullopt;
    }
    // A trip's residuals are written once and read once, so even they cost less than a tanh.
    if (find_formula(*node->primitive())->is_expensive) return std::nullopt;
    return (kEntryBytes + bytes_of(node)) / kCheapShare;
  }

 private:
  static constexpr int64_t kEntryBytes = 128;  // The upkeep of an entry, in bytes of traffic.
  static constexpr int64_t kCheapShare = 8;

  NodeSet invariants_;
  NodeSet updated_;  // What the body changes a part of, and the calls that do so.
  NodeSet stored_;   // Backward needs these in memory, not just inside a kernel.
};

class BodyTransform {
 public:
  BodyTransform(const BodyPair& body, const std::vector<bool>& is_active)
      : forward_(body.forward),
        builder_(body.backward),
        is_active_(is_active),
        results_(results_of(forward_)),
        carries_(body.caller == Op::Loop ? results_.size() : 0),
        is_invoked_(body.caller == Op::Invoke) {}

  std::vector<bool> run(KTransform& k, std::vector<bool>& is_read) {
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
    Node* residuals = backward->add_parameter("residuals", residuals_type());
    for (size_t i = carries_; i < parameters.size(); ++i) {
      local_[parameters[i]] = backward->add_parameter(parameters[i]->name, parameters[i]->type);
    }

    Nodes gradients = differentiate(k, seeds);
    set_results(backward, std::move(gradients));
    std::vector<bool> is_saved = parameters_that_rules_read(k);
    close(is_read);
    if (saves_only_residuals()) {
      holes_[0]->replacement = residuals;
      results_.push_back(saved_[0]);
    } else {
      read_residuals(residuals);
      results_.push_back(write_residuals());
    }
    set_results(forward_, results_);
    return is_saved;
  }

 private:
  Nodes differentiate(KTransform& k, std::span<const Seed> seeds) {
    Nodes sources;
    for (size_t i = 0; i < is_active_.size(); ++i) {
      if (is_active_[i]) sources.push_back(forward_->parameters[i]);
    }
    set_results(forward_, results_);
    calls_ = Manager(forward_).calls(forward_);
    k.add_residuals(calls_, active_nodes(calls_, sources));
    const Nodes found = k.pull_back(builder_, calls_, seeds, sources);
    Nodes gradients;
    size_t next = 0;
    for (const bool is_active : is_active_) {
      gradients.push_back(is_active ? found[next++] : builder_.zero());
    }
    return gradients;
  }

  // Returns a hole, which read_residuals fills.
  Node* save(Node* node) {
    saved_.push_back(node);
    return holes_.emplace_back(forward_->module->add_hole(node->type));
  }

  // Reading one result or one size of a forward value is better done in forward, which then need
  // not save the whole value.
  bool belongs_in_forward(const Node* call) const {
    return (call->calls(Op::GetItem) || call->calls(Op::Size)) &&
           call->operand(0)->graph == forward_ && call->operand(1)->is_constant() &&
           !(call->calls(Op::GetItem) && is_free(call->operand(0)));
  }

  // Calls `visit(value, reader)` for each of forward's values that backward reads, and goes on
  // through whatever `visit` puts in its place. The reader of backward's output is null.
  template <typename Visit>
  void for_each_read(Visit visit) {
    Graph* backward = builder_.graph;
    Nodes todo;
    NodeSet seen;
    const auto follow = [&](Node*& node, const Node* reader) {
      node = node->current();
      if (node->graph == backward && belongs_in_forward(node)) {
        node = node->replacement = copy_call(node, forward_, node->inputs);
      }
      if (node->graph == forward_) visit(node, reader);
      if (node->graph == backward && node->is_call() && seen.insert(node).second) {
        todo.push_back(node);
      }
    };
    follow(backward->output, nullptr);
    while (!todo.empty()) {
      Node* call = todo.back();
      todo.pop_back();
      for (Node*& input : call->inputs) follow(input, call);
    }
  }

  std::vector<bool> parameters_that_rules_read(const KTransform& k) {
    NodeSet owners;
    for_each_read([&](Node* node, const Node* reader) {
      if (reader && !is_control(reader)) owners.insert(memory_owner(node));
    });
    for (const Node* call : calls_) {
      for (Node* argument : k.saved_by_rules(call)) owners.insert(memory_owner(argument));
    }
    std::vector<bool> found;
    for (Node* parameter : forward_->parameters) found.push_back(owners.contains(parameter));
    return found;
  }

  // Replaces each of forward's values that backward reads: by an argument, by a residual, or by a
  // copy of the call that computes it.
  void close(std::vector<bool>& is_read) {
    ResidualCosts costs(forward_, calls_, carries_);
    Nodes needed;
    for_each_read([&](Node* node, const Node* reader) {
      costs.note_read(node, reader);
      needed.push_back(node);
    });
    const Nodes chosen = choose_saved(needed, costs);
    const NodeSet is_saved(chosen.begin(), chosen.end());

    for_each_read([&](Node*& node, const Node*) {
      const auto position = std::ranges::find(forward_->parameters, node);
      if (position != forward_->parameters.end())
        is_read[position - forward_->parameters.begin()] = true;
      Node*& local = local_[node];
      if (!local && costs.is_part_of_updated(node)) {
        Node* copy = Builder(forward_, node->origin).call("clone", {node});
        copy->pinned = true;
        local = save(copy);
      } else if (!local && (is_saved.contains(node) || !costs.of_computing(node))) {
        local = save(node);
      } else if (!local) {
        local = copy_call(node, builder_.graph, node->inputs);
        local->origin.order = INT64_MAX;  // Computed only when its first reader is.
        local->pinned = false;
      }
      node = local;
    });
  }

  // As a recursion does that starts with a branch. The branch's list then serves as its own.
  bool saves_only_residuals() const {
    return is_invoked_ && saved_.size() == 1 && saved_[0]->type == residuals_type() &&
           saved_[0]->calls(Op::GetItem) && is_control(saved_[0]->operand(0));
  }

  void read_residuals(Node* residuals) {
    Graph* backward = builder_.graph;
    // The list's length counts the trips, so each must add something that is never zero.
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
        builder_.call(Op::ListGet, {residuals, position, count}, Type::tuple(types_of(saved_)));
    for (size_t i = 0; i < holes_.size(); ++i) holes_[i]->replacement = builder_.item(entries, i);
  }

  Node* write_residuals() {
    const Builder last(forward_, {.order = INT64_MAX});
    Node* residuals =
        carries_ > 0 ? insert_parameter(forward_, carries_, residuals_type()) : last.zero();
    Nodes operands = {residuals, last.call(Op::ListSize, {residuals})};
    operands.insert(operands.end(), saved_.begin(), saved_.end());
    return last.call(Op::ListAdd, std::move(operands));
  }

  Graph* forward_;
  Builder builder_;
  const std::vector<bool>& is_active_;
  Nodes results_;
  size_t carries_;
  bool is_invoked_;
  Nodes calls_;
  NodeMap local_;  // What stands in backward for each of forward's values.
  Nodes saved_;
  Nodes holes_;
};

}  // namespace

std::vector<bool> transform_body(KTransform& k, const BodyPair& body,
                                 const std::vector<bool>& is_active, std::vector<bool>& is_read) {
  return BodyTransform(body, is_active).run(k, is_read);
}

}  // namespace anf
