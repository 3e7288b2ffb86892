#include "pipeline/plan.h"

#include <algorithm>

#include "ir/clone.h"
#include "ops/aliasing.h"
#include "ops/builder.h"
#include "ops/control.h"
#include "ops/infer.h"
#include "ops/shapes.h"
#include "opt/passes.h"
#include "pipeline/history_flags.h"
#include "pipeline/list_readers.h"
#include "transforms/k/expand.h"

namespace anf {
namespace {

using Sort = AutogradStep::Sort;

// The operator that takes a view again, above autograd.
const Primitive* native_view(const Node* view) {
  if (view->calls(Op::Attach)) return primitive("detach");
  if (!view->calls(Family::Reshape)) return view->primitive();
  const TensorType* base = view->operand(0)->type.tensor();
  const auto views = infer_views(*view->primitive(), types_of(view->operands()));
  const bool is_sure = base && base->strides &&
                       (base->is_static() || base->is_contiguous() ||
                        (views && !views->front().offset.is_unknown()));
  return primitive(is_sure ? "view" : "reshape");
}

// Gives every tensor that the autograd layout touches a slot.
class Slots {
 public:
  Slots(Plan& plan, const Forward& forward, const AutogradLayout& layout)
      : plan_(plan), forward_(forward), layout_(layout) {
    for (const Node* parameter : forward.graph->parameters) computed_[parameter] = plan.slots++;
    // What the steps make is numbered first, since the count of forward's values isn't known yet.
    for (const AutogradStep& step : layout.steps) {
      if (step.sort != Sort::Segment) wired_[step.node] = plan.slots++;
    }
    for (const AutogradStep& step : layout.steps) plan.steps.push_back(translate(step));
    list_new_values();
    for (const Segment& segment : plan.segments) {
      std::vector<size_t>& saved = plan.saved.emplace_back();
      for (const Segment::Saved& entry : segment.saved()) saved.push_back(computed(entry.value));
    }
    for (Node* result : forward.results) {
      plan.results.push_back(wired(result));
      const bool is_ours = result->is_call() && !wired_.contains(result);
      plan.results_require_grad.push_back(is_ours ? std::optional(forward.active.contains(result))
                                                  : std::nullopt);
    }
    find_aliases();
    for (size_t i = 0; i < forward.written.size(); ++i) {
      if (forward.written[i].is_borrowed) borrow(forward.written[i].position, forward.finals[i]);
    }
  }

  Nodes values;  // What forward must return.

 private:
  size_t computed(Node* node) {
    const auto [entry, is_new] = computed_.try_emplace(node, plan_.slots);
    if (is_new) {
      ++plan_.slots;
      values.push_back(node);
    }
    return entry->second;
  }

  size_t wired(Node* node) {
    const auto found = wired_.find(node);
    return found == wired_.end() ? computed(node) : found->second;
  }

  Plan::Step translate(const AutogradStep& from) {
    Plan::Step step{from.sort};
    if (from.sort == Sort::Segment) {
      const Segment& segment = plan_.segments[step.segment = from.index];
      for (Node* input : segment.inputs()) step.inputs.push_back(wired(input));
      for (size_t i = 0; i < segment.visible_outputs(); ++i) {
        step.outputs.push_back(computed(segment.outputs()[i]));
        if (const auto flag = layout_.flags.find(segment.outputs()[i]); flag != layout_.flags.end())
          step.flags.emplace_back(step.outputs.back(), computed(flag->second));
      }
      return step;
    }
    step.outputs = {wired(from.node)};
    if (from.sort == Sort::Write) {
      const WrittenInput& input = forward_.written[from.index];
      step.inputs = {input.position};
      if (from.is_differentiable || input.is_borrowed || plan_.tier != vm::Tier::Fused) {
        step.inputs.push_back(computed(from.node));
      } else {
        step.entry = listed_.size();
        listed_.push_back(from.node);
      }
      step.is_differentiable = from.is_differentiable;
      step.bumps_version = input.bumps_version;
    } else {
      step.view = native_view(from.node);
      for (size_t i = 0; i < step.view->arguments.size(); ++i)
        step.inputs.push_back(wired(from.node->operand(i)));
    }
    return step;
  }

  void list_new_values() {
    if (listed_.empty()) return;
    const Builder last(forward_.graph, {.order = INT64_MAX});
    Nodes operands = {last.constant(Zero{}), last.constant(int64_t{0})};
    operands.insert(operands.end(), listed_.begin(), listed_.end());
    plan_.new_values = computed(last.call(Op::ListAdd, std::move(operands)));
  }

  void find_aliases() {
    std::unordered_map<const Node*, size_t> owners;
    for (const Node* parameter : forward_.graph->parameters)
      owners[parameter] = computed_[parameter];
    for (Node* value : values) {
      if (!value->type.tensor()) continue;
      if (is_opaque(memory_owner(value))) plan_.opaque.push_back(computed_[value]);
      const auto [owner, is_new] = owners.try_emplace(memory_owner(value), computed_[value]);
      if (!is_new) plan_.aliases.push_back({computed_[value], owner->second});
    }
  }

  void borrow(size_t position, Node* final) {
    Plan::Borrowed& borrowed = plan_.borrowed.emplace_back(Plan::Borrowed{position});
    const auto shows_final = [&](Node* value) {
      return value->type.tensor() && memory_owner(value) == memory_owner(final);
    };
    // A replay reads tensors that eager would not have saved. They must outlast the next write to
    // the argument, so they keep a copy of it.
    for (const Segment& segment : plan_.segments) {
      const auto& saved = segment.saved();
      if (std::ranges::count(saved, Segment::Saved::History::Replayed, &Segment::Saved::history) >
              0 &&
          std::ranges::any_of(saved, shows_final, &Segment::Saved::value)) {
        return;
      }
    }
    for (Node* value : values) {
      if (shows_final(value)) borrowed.slots.push_back(computed_[value]);
    }
  }

  Plan& plan_;
  const Forward& forward_;
  const AutogradLayout& layout_;
  std::unordered_map<const Node*, size_t> computed_;
  std::unordered_map<const Node*, size_t> wired_;
  Nodes listed_;
};

}  // namespace

Plan::Plan(Graph* source, const Signature& signature, std::shared_ptr<Host> host)
    : module(host), tier(signature.tier) {
  Module scratch(std::move(host));
  Graph* typed = specialize(source, signature.types, scratch);
  if (is_verifying) verify_after("specialize", typed);
  std::vector<WrittenInput> written =
      run_pass("functionalize", functionalize, typed, signature.placements);
  run_pass("pin_observed", pin_observed, typed);
  if (signature.allows_taylor_mode) {
    taylor::Outcome chosen = taylor::choose_modes(typed);
    modes = std::move(chosen.choices);
    wants_exact_sizes = chosen.wants_exact_sizes;
    uses_taylor_mode = std::exchange(typed, chosen.graph) != chosen.graph;
  }
  run_pass("pin_makers", pin_makers, typed);
  LoopPolicy loops(typed, signature.loop_memory,
                   std::ranges::count(signature.requires_grad, true) > 0);
  list_budget = loops.list_budget;
  generators = loops.generators;
  differentiate(typed, loops.stretches ? &*loops.stretches : nullptr);
  graph = clone(typed, module);
  if (!signature.is_backward) separate_list_readers(graph, signature.requires_grad);
  const bool has_flags = !signature.is_backward && run_pass("add_history_flags", add_history_flags,
                                                            graph, signature.requires_grad);

  const Forward facts(graph, signature.requires_grad, std::move(written), tier, has_flags);
  symbols = facts.symbols;
  AutogradLayout layout(facts);
  for (SegmentCalls& calls : layout.segments) segments.emplace_back(facts, std::move(calls));
  is_covered = std::ranges::all_of(segments, &Segment::is_covered) &&
               std::ranges::none_of(facts.calls, [](const Node* call) {
                 return call->calls(Op::Callback) || call->calls(Op::Fail);
               });

  const Builder last(graph, {.order = INT64_MAX});
  graph->output =
      last.call(Op::After, {last.tuple(Slots(*this, facts, layout).values), facts.token});
  if (is_verifying) verify_after("the K-transform", graph);
  forward = compile_bytecode(graph, tier);
}

vm::Bytecode compile_bytecode(Graph* graph, vm::Tier tier) {
  Module scratch(graph->module->host());
  Graph* copy = clone(graph, scratch);
  // Finalizing unpins every call, but lowering must still know which results the user will hold.
  const auto results = [&] {
    const Node* output = copy->output->calls(Op::After) ? copy->output->operand(0) : copy->output;
    return output->calls(Op::Tuple) ? output->operands() : NodeSpan();
  };
  std::vector<bool> is_held;
  for (const Node* result : results()) is_held.push_back(result->pinned);
  finalize(copy);
  is_held.resize(results().size());
  for (size_t i = 0; i < is_held.size(); ++i) results()[i]->pinned |= is_held[i];
  return vm::lower(copy, tier);
}

}  // namespace anf
