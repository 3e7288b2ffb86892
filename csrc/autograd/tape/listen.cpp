#include "autograd/tape/listen.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include "ops/schema.h"
#include "transforms/rules/registry.h"

namespace anf::tape {
namespace {

using c10::DispatchKey;
using torch::autograd::impl::gradient_edge;

thread_local std::vector<std::shared_ptr<Tape>> open_tapes;

bool requires_grad(const IValue& value) {
  if (value.isTensor()) return value.toTensor().requires_grad();
  return value.isList() && std::ranges::any_of(value.toListRef(), requires_grad);
}

// One call on its way to becoming a record.
class Entry {
 public:
  // `describe` adds the call's arguments and results. Returns whether a rule covers them.
  template <typename Describe>
  bool find_rule(const Primitive& primitive, Describe describe) {
    Caches& caches = *open_tapes.back()->caches;
    // Some formulas must know their numbers, as a norm's must know its order.
    for (const bool fixes_numbers : {false, true}) {
      call_.emplace(primitive, fixes_numbers);
      if (!describe(*call_)) return false;
      record_.rule = caches.rules.find(call_->key);
      if (!record_.rule)
        record_.rule =
            caches.rules.put(call_->key, std::make_shared<CallRule>(*call_, caches.host));
      if (!record_.rule->is_covered) continue;
      for (size_t leaf : record_.rule->inputs)
        record_.inputs.push_back(gradient_edge(tensor(leaf)));
      return true;
    }
    return false;
  }

  // Copies the arguments that the rule reads and that a write to `self` would change.
  void preserve_from(const at::Tensor& self) {
    for (size_t leaf : record_.rule->reads) {
      IValue& value = call_->leaves[leaf];
      if (leaf < call_->argument_leaves && value.isTensor() && value.toTensor().is_alias_of(self))
        value = value.toTensor().clone();
    }
  }

  // Once the call has run. `first_number` is the lowest that a node of its own can have.
  void finish(uint64_t first_number) {
    for (size_t leaf : record_.rule->outputs) {
      const at::Tensor& output = tensor(leaf);
      const NodePointer& node = output.grad_fn();
      if (!node || node->sequence_nr() < first_number || (record_.node && node != record_.node))
        return;
      record_.node = node;
      record_.places.push_back(output.output_nr());
    }
    for (size_t leaf : record_.rule->reads) {
      IValue& value = call_->leaves[leaf];
      if (value.isTensor() && value.toTensor().is_inference()) return;
      const int64_t version = value.isTensor() ? value.toTensor()._version() : 0;
      record_.saved.push_back({std::move(value), version});
    }
    for (size_t i = 1; i < open_tapes.size(); ++i) open_tapes[i]->add(record_);
    open_tapes[0]->add(std::move(record_));
  }

 private:
  const at::Tensor& tensor(size_t leaf) const { return call_->leaves[leaf].toTensor(); }

  std::optional<Observed> call_;
  Record record_;
};

class Listener : public c10::OperatorKernel {
 public:
  explicit Listener(const Primitive& primitive) : primitive_(primitive) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kTapeKey);
    // Autocast makes the call again, with the arguments that autograd will see.
    if (keys.has_any(c10::autocast_dispatch_keyset)) return op.redispatchBoxed(keys, stack);

    const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const bool is_recorded = keys.highestFunctionalityKey() == DispatchKey::AutogradFunctionality &&
                             c10::GradMode::is_enabled() && !open_tapes.empty() &&
                             std::ranges::any_of(arguments, requires_grad);
    if (!is_recorded) return run(op, keys, stack);
    primitive_.writes ? record_write(op, keys, stack, arguments)
                      : record(op, keys, stack, arguments);
  }

 private:
  // What an operator calls inside is part of it.
  static void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard deaf(kTapeKey);
    op.redispatchBoxed(keys, stack);
  }

  void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack,
              Arguments given) const {
    const c10::SmallVector<IValue, 8> arguments(given.begin(), given.end());
    const uint64_t first_number = at::sequence_number::peek();
    run(op, keys, stack);
    Entry entry;
    const auto describe = [&](Observed& call) {
      return call.add_arguments(op.schema(), arguments) &&
             call.add_results(torch::jit::last(*stack, primitive_.results));
    };
    if (entry.find_rule(primitive_, describe)) entry.finish(first_number);
  }

  void record_write(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack,
                    Arguments arguments) const {
    const at::Tensor self = arguments[0].toTensor();
    const Primitive& form = *functional_form(primitive_);
    const auto describe = [&](Observed& call) {
      if (!call.add_arguments(op.schema(), arguments)) return false;
      call.add_written(self);
      return true;
    };
    // A write through a view gives its base a node that does more than the operator.
    Entry entry;
    if (self.is_view() || !Registry::instance().covers(form) || !entry.find_rule(form, describe))
      return run(op, keys, stack);
    entry.preserve_from(self);
    const uint64_t first_number = at::sequence_number::peek();
    run(op, keys, stack);
    entry.finish(first_number);
  }

  const Primitive& primitive_;
};

bool writes_only_self(const Primitive& primitive) {
  return primitive.results == 1 && primitive.arguments[0].is_written &&
         std::ranges::count(primitive.arguments, true, &Argument::is_written) == 1;
}

// Every other operator falls through the key at no cost, so a composite one is heard as its parts.
void install_listeners() {
  // They stay registered until the process ends.
  auto* others = new torch::Library(torch::Library::IMPL, "_", kTapeKey, __FILE__, __LINE__);
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", kTapeKey, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFallthrough());

  std::unordered_set<std::string> with_rules;
  std::unordered_set<std::string> in_place;
  for (const std::string& name : Registry::instance().differentiable()) {
    with_rules.insert(name);
    in_place.insert(name.substr(0, name.find('.')) + "_");
  }
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.getNamespace() != "aten") continue;
    const std::string base = op.name.substr(std::string_view("aten::").size());
    const std::string name = op.overload_name.empty() ? base : base + "." + op.overload_name;
    if (!with_rules.contains(name) && !in_place.contains(base)) continue;
    const Primitive* found = find_primitive(name);
    if (!found || (found->writes ? !writes_only_self(*found) : !with_rules.contains(name)))
      continue;
    aten->impl(name.c_str(),
               torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Listener>(*found)));
  }
}

}  // namespace

void open(std::shared_ptr<Tape> tape) {
  static std::once_flag once;
  std::call_once(once, install_listeners);
  open_tapes.push_back(std::move(tape));
  c10::impl::tls_set_dispatch_key_included(kTapeKey, true);
}

void close(const std::shared_ptr<Tape>& tape) {
  TORCH_CHECK(std::erase(open_tapes, tape) == 1, "a tape must close on the thread that opened it");
  c10::impl::tls_set_dispatch_key_included(kTapeKey, !open_tapes.empty());
}

}  // namespace anf::tape
