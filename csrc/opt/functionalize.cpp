#include "opt/functionalize.h"

#include <algorithm>
#include <ranges>

#include "ir/clone.h"
#include "ops/aliasing.h"
#include "ops/infer.h"
#include "ops/updates.h"
#include "opt/view_inverse.h"

namespace anf {
namespace {

bool is_writer(const Node* call) { return call->primitive() && call->primitive()->writes; }

// The tensors that an operand names: itself, or the elements of a list.
Nodes tensors_in(Node* operand) {
  if (operand->calls(Op::Tuple)) return {operand->operands().begin(), operand->operands().end()};
  return operand->is_constant() ? Nodes() : Nodes{operand};
}

// What a tensor is a view of. The result of an in-place call is the tensor that it wrote.
Node* parent_of(const Node* node) {
  const bool returns_self = is_writer(node) && node->primitive()->results == 1 &&
                            node->primitive()->arguments[0].is_written;
  return returns_self ? node->operand(0) : aliased(node);
}

// As the front ends record requires_grad_(). A gradient may be asked for it, whatever is written.
bool is_new_leaf(const Node* node) {
  return node->calls("alias") && node->operand(0)->calls("detach");
}

Node* base_of(Node* node) {
  while (Node* parent = parent_of(node)) node = parent;
  return node;
}

// Of the target's base. Eager hides batch norm's updates, and writes through `.data`.
bool bumps_version(const Primitive& writer, const Node* target) {
  for (const Node* view = target; view; view = parent_of(view)) {
    if (view->primitive() && view->primitive()->label == "data") return false;
  }
  return writer.name.find("batch_norm") == std::string::npos;
}

// The calls of some graphs and of the bodies inside them. Recursion is not followed into `outer`.
Nodes nested_calls(std::vector<Graph*> graphs, const Manager& manager,
                   const std::vector<Graph*>& outer = {}) {
  Nodes calls;
  for (size_t next = 0; next < graphs.size(); ++next) {
    for (Node* call : manager.calls(graphs[next])) {
      calls.push_back(call);
      for (Graph* body : bodies_of(call)) {
        if (std::ranges::count(graphs, body) + std::ranges::count(outer, body) == 0) {
          graphs.push_back(body);
        }
      }
    }
  }
  return calls;
}

Nodes written_tensors(const Node* call) {
  Nodes targets;
  for (size_t i = 0; is_writer(call) && i < call->primitive()->arguments.size(); ++i) {
    if (!call->primitive()->arguments[i].is_written) continue;
    for (Node* target : tensors_in(call->operand(i))) {
      if (!target->is_constant()) targets.push_back(target);
    }
  }
  return targets;
}

Nodes written_bases(NodeSpan calls) {
  Nodes bases;
  for (const Node* call : calls) {
    for (Node* target : written_tensors(call)) {
      if (std::ranges::count(bases, base_of(target)) == 0) bases.push_back(base_of(target));
    }
  }
  return bases;
}

// Whether a call that writes leaves some of its target's base as it was.
bool writes_part(const Node* call, Node* target) {
  if (functional_form(*call->primitive())->traits.in_place) return true;
  for (const Node* view = target; view; view = parent_of(view)) {
    if (is_part(view)) return true;
  }
  return false;
}

class Functionalizer {
 public:
  Functionalizer(Graph* graph, const Manager& manager, std::span<const Placement> placements)
      : root_(graph), graph_(graph), manager_(manager), placements_(placements), builder_(graph) {}

  // The calls are left as they are, since they describe the views. Those that read something new
  // are copied, and those that don't are shared.
  std::vector<WrittenInput> run(bool returns_writes) {
    for (const Node* call : nested_calls({graph_}, manager_)) {
      has_as_strided_ |= call->calls("as_strided");
      reads_storage_ |= call->primitive() && call->primitive()->traits.reads_storage;
      for (size_t i = 0; is_writer(call) && i < call->primitive()->arguments.size(); ++i) {
        if (!call->primitive()->arguments[i].is_written) continue;
        for (Node* target : tensors_in(call->operand(i))) {
          (writes_part(call, target) ? written_in_part_ : written_whole_).insert(base_of(target));
        }
      }
    }
    run_calls();

    std::vector<WrittenInput> written;
    const bool has_token = graph_->output->calls(Op::After);
    Node* results = read(has_token ? graph_->output->operand(0) : graph_->output);
    for (size_t i = 0; returns_writes && i < graph_->parameters.size(); ++i) {
      Node* parameter = graph_->parameters[i];
      if (!versions_.contains(parameter)) continue;
      written.push_back({i, bumps(parameter) > 0, can_borrow(parameter)});
    }
    if (!written.empty()) {
      Nodes all = builder_.items(results);
      for (const WrittenInput& input : written)
        all.push_back(read(graph_->parameters[input.position]));
      results = builder_.tuple(std::move(all));
    }
    graph_->output =
        has_token ? builder_.call(Op::After, {results, read(graph_->output->operand(1))}) : results;
    return written;
  }

 private:
  struct State {
    Node* value;
    Node* base;
    int version = 0;  // Of the base, when `value` was taken.
    int bumps = 0;    // Of eager's version counter, when the view was first taken.
    // For a view with a history of its own, such as detach(x): its value after the last write.
    Node* written = nullptr;
    // Of a view that was taken again: a twin of `value` that the program has no name for.
    Node* twin = nullptr;
  };

  bool can_borrow(const Node* parameter) const {
    const TensorType* type = parameter->type.tensor();
    return type && type->is_dense() && !written_whole_.contains(parameter) && !reads_storage_ &&
           !(is_argument(parameter) && placement(parameter).block >= 0);
  }

  void run_calls() {
    for (Node* call : manager_.calls(graph_)) {
      builder_.origin = call->origin;
      if (is_writer(call)) {
        write(call);
      } else if (is_control(call) && !entered_.contains(bodies_of(call)[0])) {
        enter(call);
      } else if (!call->calls(Op::Tuple)) {
        evaluate(call);
      }
    }
  }

  // The tensors from outside a control call that its bodies write.
  Nodes written_around(const Node* call) const {
    Nodes bases = written_bases(nested_calls(bodies_of(call), manager_, open_));
    std::erase_if(bases,
                  [&](const Node* base) { return std::ranges::count(open_, base->graph) == 0; });
    const bool overlaps = std::ranges::any_of(
        bases, [&](const Node* base) { return is_argument(base) && placement(base).block >= 0; });
    if (overlaps || (!bases.empty() && call->calls(Op::Invoke))) {
      throw Unsupported(overlaps ? "a write to overlapping arguments in a branch or loop"
                                 : "a write to a captured tensor in a recursive function",
                        call->origin);
    }
    return bases;
  }

  // A tensor that was detached before a control call, as a new leaf is, keeps its own history
  // through the writes inside, since those may not change it.
  void anchor_detached_views(const Node* control) {
    for (const Node* call : nested_calls(bodies_of(control), manager_, open_)) {
      for (Node* view : written_tensors(call)) {
        for (; view; view = parent_of(view)) {
          if (view->calls("detach") && view->graph == graph_ && !state(view).written)
            state(view).written = read(view);
        }
      }
    }
  }

  // Each base that the bodies write becomes one more result, and of a loop one more carry.
  void enter(Node* call) {
    const std::vector<Graph*> bodies = bodies_of(call);
    entered_.insert(bodies[0]);
    const Nodes bases = written_around(call);
    anchor_detached_views(call);
    Node* copy = copy_call(call, graph_, call->inputs);
    for (Node*& input : copy->inputs) input = read(input);
    const size_t first = call->type.elements().size();
    for (Node* base : bases) {
      if (call->calls(Op::Loop)) copy->inputs.push_back(read(base));
      add_result_type(copy, base->type);
    }
    std::vector<bool> keeps_history(bases.size(), true);
    for (Graph* body : bodies) run_body(body, call->calls(Op::Loop), bases, keeps_history);

    state(call) = {copy, call};
    for (size_t i = 0; i < bases.size(); ++i) {
      const Expr value(builder_, builder_.item(copy, first + i));
      replace(bases[i],
              (keeps_history[i] ? value.call("attach", {Expr(builder_, read(bases[i]))}) : value)
                  .node());
    }
  }

  void run_body(Graph* body, bool is_loop, const Nodes& bases, std::vector<bool>& keeps_history) {
    const auto outside = std::tuple(graph_, builder_, states_, versions_);
    open_.push_back(graph_ = builder_.graph = body);
    Nodes histories;
    for (Node* base : bases) {
      if (is_loop) replace(base, body->add_parameter(base->name, base->type));
      histories.push_back(history_of(read(base)));
    }
    run_calls();
    Nodes results = results_of(body);
    for (Node*& result : results) result = read(result);
    for (size_t i = 0; i < bases.size(); ++i) {
      results.push_back(read(bases[i]));
      if (history_of(results.back()) != histories[i]) keeps_history[i] = false;
    }
    set_results(body, std::move(results));
    open_.pop_back();
    std::tie(graph_, builder_, states_, versions_) = outside;
  }

  void replace(Node* base, Node* value) {
    state(base).value = value;
    state(base).version = ++versions_[base];
  }

  bool is_argument(const Node* node) const {
    return node->is_parameter() && node->graph == root_ && !placements_.empty();
  }

  State& state(Node* node) { return states_.try_emplace(node, State{node, node}).first->second; }

  int version(const Node* base) const {
    const auto found = versions_.find(base);
    return found == versions_.end() ? 0 : found->second;
  }

  int bumps(const Node* base) const {
    const auto found = bumps_.find(base);
    return found == bumps_.end() ? 0 : found->second;
  }

  Node* with_inputs(Node* call, Nodes inputs) const {
    if (inputs == call->inputs) return call;
    Node* copy = copy_call(call, graph_, std::move(inputs));
    copy->origin.order = builder_.origin.order;
    if (copy->primitive()) copy->type = infer(copy);
    return copy;
  }

  void evaluate(Node* call) {
    Nodes inputs;
    for (Node* input : call->inputs) inputs.push_back(read(input));
    // A write that is now a plain call is ordered by its data, and leaves the chain of effects.
    if (call->calls(Op::After) && is_writer(call->operand(1)) &&
        !call->operand(1)->primitive()->is_random) {
      state(call).value = inputs[1];
      return;
    }
    if (call->calls(Op::After) && is_writer(call->operand(1)))
      inputs[2] = effects_.at(call->operand(1));
    if (call->calls(Op::Grad)) {
      Nodes targets = builder_.items(inputs[2]);
      for (Node*& target : targets) target = history_of(target);
      inputs[2] = builder_.tuple(std::move(targets));
    }
    Node* parent = call->type.is(Kind::Token) ? nullptr : aliased(call);
    Node* base = parent ? state(parent).base : call;
    state(call) = {with_inputs(call, std::move(inputs)), base, version(base), bumps(base)};
    // Were this copy dropped, backward would keep the whole base, which each write must then copy.
    if ((call->calls("clone") || call->calls("_to_copy")) &&
        written_in_part_.contains(base_of(call->operand(0)))) {
      state(call).value->pinned = true;
    }
  }

  // The value that an object holds now.
  Node* read(Node* node) {
    if (node->is_constant()) return node;
    if (node->calls(Op::Tuple)) {
      Nodes inputs;
      for (Node* input : node->inputs) inputs.push_back(read(input));
      return with_inputs(node, std::move(inputs));
    }
    Nodes stale;
    for (Node* view = node; state(view).version != version(state(view).base);
         view = step_up(view)) {
      stale.push_back(view);
    }
    for (Node* view : std::views::reverse(stale)) refresh(view);
    return state(node).value;
  }

  // Once its base's version is bumped, eager hangs a view's history straight from the base. The
  // views in between get no gradient from it, so it is taken from their twins. Those merge with
  // them later, unless the difference can be observed.
  void refresh(Node* view) {
    State& own = state(view);
    const State& parent = state(step_up(view));
    Node* unnamed = parent.twin ? parent.twin : parent.value;
    const bool is_rebased = !is_writer(view) && own.bumps != bumps(own.base);
    own.value = take_again(view, is_rebased ? unnamed : parent.value);
    own.version = version(own.base);
    // One that has a history of its own is the base of the views below it.
    const bool shares_history =
        view_call(view) && !view->calls("detach") && !is_new_leaf(view) && !own.written;
    own.twin = is_writer(view) || shares_history ? take_again(view, unnamed) : nullptr;
  }

  // As parent_of(), but it stops at a split, so that the pieces share one new split.
  static Node* step_up(const Node* view) {
    return view->calls(Op::GetItem) && view_call(view) ? view->operand(0) : parent_of(view);
  }

  Node* take_again(Node* view, Node* parent) {
    if (is_writer(view)) return parent;
    if (!view_call(view)) {
      // The result of a user's rule. A write through it has carried its history to the parent.
      if (state(view).written) return parent;
      throw Unsupported("a write behind the result of a hook or an autograd.Function",
                        builder_.origin);
    }
    if (state(view).written) return builder_.call(Op::Attach, {parent, state(view).written});
    if (is_new_leaf(view)) return builder_.call(Op::Attach, {parent, state(view).value});
    Nodes inputs = view_operands(view, parent);
    inputs.insert(inputs.begin(), view->callee());
    return with_inputs(view, std::move(inputs));
  }

  Nodes view_operands(const Node* call, Node* parent) {
    Nodes operands = {parent};
    for (Node* operand : call->operands().subspan(1)) operands.push_back(read(operand));
    return operands;
  }

  // Whether a write to this view becomes a scatter into its parent.
  static bool is_scattered(const Node* view) {
    return takes_part(view) &&
           !std::ranges::equal(view->type.tensor()->sizes, view->operand(0)->type.tensor()->sizes,
                               are_same);
  }

  void write(Node* call) {
    const Primitive& writer = *call->primitive();
    const Primitive* form = functional_form(writer);
    Nodes operands;
    for (Node* operand : form->has_effect ? call->operands() : arguments_of(call)) {
      operands.push_back(read(operand));
    }
    const bool returns_self = parent_of(call) != nullptr;
    // The old part's gradient is zero, and the scatter's own rule says so more cheaply.
    if (form->name == "copy" && is_scattered(call->operand(0))) {
      operands[0] = builder_.call("detach", {operands[0]});
    }
    Node* result = effects_[call] = builder_.call(
        form, std::move(operands), form->results == 1 && returns_self ? call->declared : Type());
    const Nodes results = form->results == 1 ? Nodes{result} : builder_.items(result);

    size_t next =
        results.size() - std::ranges::count(writer.arguments, true, &Argument::is_written);
    if (!returns_self && std::cmp_not_equal(next, writer.results)) {
      throw Unsupported("the operator " + writer.name + ", which returns what it writes",
                        call->origin);
    }
    state(call) = returns_self ? State{call, state(call->operand(0)).base, -1}
                               : State{next == 1 ? results[0] : result, call};
    for (size_t i = 0; i < writer.arguments.size(); ++i) {
      if (!writer.arguments[i].is_written) continue;
      Node* value = results[next++];
      const Nodes targets = tensors_in(call->operand(i));
      for (size_t j = 0; j < targets.size(); ++j) {
        if (targets[j]->is_constant()) continue;
        store(targets[j], call->operand(i)->calls(Op::Tuple) ? builder_.item(value, j) : value);
        if (bumps_version(writer, targets[j])) ++bumps_[state(targets[j]).base];
      }
    }
  }

  void store(Node* target, Node* new_value) {
    Node* base = state(target).base;
    if (std::ranges::count(open_, base->graph) == 0) {
      throw Unsupported("a write to a captured tensor", builder_.origin);
    }
    Expr value = cast({builder_, new_value}, Expr(builder_, target).dtype());
    for (Node* view = target; view != base; view = parent_of(view)) {
      const Expr parent(builder_, read(parent_of(view)));
      if (view->calls("as_strided")) check_as_strided(parent_of(view));
      const bool has_own_history = view->calls("detach") || (!view_call(view) && !is_writer(view));
      // It is read before it is marked as written.
      const bool keeps_history = history_of(value.node()) == history_of(read(view));
      if ((has_own_history || (is_new_leaf(view) && !keeps_history)) && view->graph == graph_) {
        state(view).written = value.node();
      } else if (has_own_history && !(keeps_history && view->calls("detach"))) {
        throw Unsupported("a write in a branch or loop to a tensor detached outside it",
                          builder_.origin);
      }
      if (!view_call(view)) continue;
      value = write_through(view, view_operands(view_call(view), parent.node()), parent, value);
      if (keeps_history && !view->calls("detach")) value = value.call("attach", {parent});
    }
    assign(base, value);
    if (is_argument(base)) update_overlapping(base, value);
  }

  // as_strided counts from the start of the storage, which a new value doesn't share.
  void check_as_strided(Node* parent) {
    while (parent->calls("detach") || parent->calls("alias")) parent = parent->operand(0);
    if (parent != state(parent).base) {
      throw Unsupported("a write through as_strided of a view", builder_.origin);
    }
  }

  // The new value keeps the base's layout, as the written memory would.
  void assign(Node* base, Expr value) {
    const TensorType& layout = Expr(builder_, base).tensor();
    const bool is_whole =
        !base->is_parameter() ||
        (layout.is_dense() && (!is_argument(base) || placement(base).starts_storage));
    if (has_as_strided_ && !is_whole) {
      throw Unsupported("as_strided beside a write to part of an argument's memory",
                        builder_.origin);
    }
    if (has_as_strided_ || (layout.is_dense() && !value.tensor().same_layout(layout))) {
      Node* old = read(base);
      const Expr copied = Expr(builder_, old).call("detach").call("copy", {value});
      // An unchanged history must stay visible, or a leaf would be written under autograd.
      const bool keeps_history = history_of(value.node()) == history_of(old);
      value = keeps_history ? copied.call("attach", {Expr(builder_, old)}) : copied;
    }
    replace(base, value.node());
  }

  const Placement& placement(const Node* parameter) const {
    return placements_[std::ranges::find(root_->parameters, parameter) - root_->parameters.begin()];
  }

  void update_overlapping(Node* written, const Expr& value) {
    const Placement& here = placement(written);
    for (size_t i = 0; here.block >= 0 && i < placements_.size(); ++i) {
      Node* other = graph_->parameters[i];
      if (other == written || placements_[i].block != here.block) continue;
      const Expr old(builder_, read(other));
      const Expr seen = write_overlap({*written->type.tensor(), here.offset}, value,
                                      {*other->type.tensor(), placements_[i].offset}, old);
      const bool shares_history =
          placements_[i].family == here.family && history_of(value.node()) != written;
      assign(other, shares_history ? seen : seen.call("attach", {old}));
    }
  }

  Graph* root_;
  Graph* graph_;
  std::vector<Graph*> open_{root_};  // The graph being run, after those that enclose it.
  std::unordered_set<const Graph*> entered_;
  const Manager& manager_;
  std::span<const Placement> placements_;
  Builder builder_;
  bool has_as_strided_ = false;
  bool reads_storage_ = false;
  NodeSet written_in_part_, written_whole_;  // Bases. One may be in both.
  std::unordered_map<const Node*, State> states_;
  std::unordered_map<const Node*, int> versions_;  // Of the bases that have been written.
  std::unordered_map<const Node*, int> bumps_;     // How many of those writes eager counts.
  NodeMap effects_;                                // The functional call that each write became.
};

}  // namespace

std::vector<WrittenInput> functionalize(Graph* root, std::span<const Placement> placements) {
  const Manager manager(root);
  std::vector<WrittenInput> written;
  for (Graph* graph : manager.graphs()) {
    const auto uses = manager.uses(root->module->constant(graph));
    // A body is run from its call.
    if (!uses.empty() && uses[0].user && is_control(uses[0].user)) continue;
    const Nodes calls = nested_calls({graph}, manager);
    const auto writer = std::ranges::find_if(calls, is_writer);
    if (writer == calls.end()) continue;
    const auto is_rule = [](const Use& use) { return use.user && use.user->calls(Op::WithRule); };
    if (!std::ranges::all_of(calls, &Node::primitive) || !std::ranges::all_of(uses, is_rule)) {
      throw Unsupported("a write among calls of closures", (*writer)->origin);
    }
    if (graph == root) {
      written = Functionalizer(graph, manager, placements).run(true);
    } else {
      Functionalizer(graph, manager, {}).run(false);
    }
  }
  return written;
}

std::vector<size_t> written_parameters(Graph* root) {
  const Nodes bases = written_bases(nested_calls({root}, Manager(root)));
  std::vector<size_t> positions;
  for (size_t i = 0; i < root->parameters.size(); ++i) {
    if (std::ranges::count(bases, root->parameters[i]) > 0) positions.push_back(i);
  }
  return positions;
}

}  // namespace anf
