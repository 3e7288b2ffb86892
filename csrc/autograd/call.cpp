#include "autograd/call.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cstring>
#include <list>

#include "autograd/node.h"
#include "runtime/draws.h"
#include "runtime/loan.h"
#include "runtime/register.h"

namespace anf {
namespace {

namespace autograd = torch::autograd;

// Says whether it could. An optimiser's writes are many and small, and copy_ costs far more.
bool move_bytes(const vm::Register& value, const at::Tensor& target) {
  constexpr size_t kMostBytes = 128 << 10;  // Past this, copy_ may use several threads.
  const std::optional<vm::Elements> source = value.elements();
  if (!source || !target.is_cpu() || !vm::is_plain(target) || target.is_inference() ||
      target.scalar_type() != source->dtype || target.sizes() != source->sizes ||
      target.strides() != source->strides || !target.is_non_overlapping_and_dense() ||
      target.numel() == 0 || target.nbytes() > kMostBytes) {
    return false;
  }
  std::memmove(target.mutable_data_ptr(), source->data, target.nbytes());
  return true;
}

class Call {
 public:
  Call(const std::shared_ptr<const Compiled>& compiled, std::vector<IValue> arguments,
       vm::DrawLog* draws = nullptr)
      : compiled_(compiled), plan_(compiled->plan), slots_(std::move(arguments)), draws_(draws) {}

  std::vector<IValue> run() {
    if (!plan_.segments.empty()) {
      // Taken now, since a write to an argument changes its edge.
      edges_.resize(plan_.slots);
      for (size_t slot = 0; slot < slots_.size(); ++slot) note_edge(slot);
    }
    run_forward();
    c10::SmallVector<NodePointer, 4> nodes(plan_.segments.size());
    for (size_t i = 0; i < plan_.steps.size(); ++i) {
      const Plan::Step& step = plan_.steps[i];
      switch (step.sort) {
        case AutogradStep::Sort::Segment:
          nodes[step.segment] = add_node(step);
          break;
        case AutogradStep::Sort::View:
          take_view(step, compiled_->views[i]);
          break;
        case AutogradStep::Sort::Write:
          write(step);
          break;
      }
      for (size_t slot : step.outputs) note_edge(slot);
    }
    // Saved last, since a write also raises the version of what shares its storage.
    for (size_t segment = 0; segment < nodes.size(); ++segment) {
      auto& node = static_cast<AnfBackward&>(*nodes[segment]);
      for (size_t slot : plan_.saved[segment]) node.save(slots_[slot]);
    }
    std::vector<IValue> results;
    results.reserve(plan_.results.size());
    for (size_t slot : plan_.results) results.push_back(slots_[slot]);
    return results;
  }

 private:
  bool holds_tensor(size_t slot) const {
    return slots_[slot].isTensor() && slots_[slot].toTensor().defined();
  }

  void note_edge(size_t slot) {
    if (!edges_.empty() && holds_tensor(slot))
      edges_[slot] = autograd::impl::gradient_edge(slots_[slot].toTensor());
  }

  // A run that leaves early has written nothing.
  std::vector<IValue> run_program(std::list<vm::Loan>& loans) const {
    try {
      std::vector<IValue> arguments = slots_;
      for (const Plan::Borrowed& borrowed : plan_.borrowed) {
        arguments[borrowed.position] =
            loans.emplace_back(slots_[borrowed.position].toTensor()).stand_in();
      }
      return vm::unpack_tuple(
          compiled_->forward.run(std::move(arguments), draws_, plan_.list_budget));
    } catch (...) {
      for (vm::Loan& loan : loans) loan.undo();
      throw;
    }
  }

  // A final value that is already in its argument's memory becomes a view of that argument. The
  // copy that commits it then has nothing to move, and what backward saves of it has its version.
  void end_loan(vm::Loan& loan, const Plan::Borrowed& borrowed) {
    const at::Tensor& argument = slots_[borrowed.position].toTensor();
    for (size_t slot : borrowed.slots) {
      if (!holds_tensor(slot) || !loan.is_shown_by(slots_[slot].toTensor())) continue;
      slots_[slot] = loan.in_argument(slots_[slot].toTensor());
      if (argument.is_inference()) continue;
      autograd::impl::set_version_counter(slots_[slot].toTensor(),
                                          autograd::impl::version_counter(argument));
    }
    loan.end();
  }

  void run_forward() {
    std::list<vm::Loan> loans;
    std::vector<IValue> values = run_program(loans);
    const size_t arguments = slots_.size();
    slots_.reserve(plan_.slots);
    slots_.resize(plan_.slots - values.size());
    for (IValue& value : values) {
      // Two values that differ only in their history are one tensor to the VM.
      const bool is_shared =
          value.isTensor() && value.toTensor().defined() && value.toTensor().use_count() > 1;
      slots_.push_back(is_shared ? without_history(value.toTensor()) : std::move(value));
      value = IValue();
    }
    for (auto borrowed = plan_.borrowed.begin(); vm::Loan& loan : loans)
      end_loan(loan, *borrowed++);
    for (size_t slot : plan_.opaque) resolve_sharing(slot, arguments);
    for (auto [slot, owner] : plan_.aliases) {
      if (!holds_tensor(slot) || !holds_tensor(owner)) continue;
      const at::Tensor& view = slots_[slot].toTensor();
      const at::Tensor& base = slots_[owner].toTensor();
      if (view.is_inference() || base.is_inference() || !view.is_alias_of(base)) continue;
      autograd::impl::set_version_counter(view, autograd::impl::version_counter(base));
    }
  }

  // A tensor from a branch or loop shares the version of an argument or a result whose memory it
  // turns out to have. Memory that residuals hold is copied, since their versions are not checked.
  void resolve_sharing(size_t slot, size_t arguments) {
    if (!holds_tensor(slot)) return;
    const at::Tensor& tensor = slots_[slot].toTensor();
    if (tensor.is_inference() || !tensor.has_storage() || tensor.storage().use_count() == 1) return;
    size_t holders = 0;
    std::optional<size_t> first;
    for (size_t other = 0; other < slots_.size(); ++other) {
      if (!holds_tensor(other) || !tensor.is_alias_of(slots_[other].toTensor())) continue;
      ++holders;
      first = first.value_or(other);
    }
    if (first >= arguments && holders < tensor.storage().use_count()) {
      slots_[slot] = tensor.clone();
    } else if (const at::Tensor& owner = slots_[first.value()].toTensor(); !owner.is_inference()) {
      for (size_t other = arguments; other < slots_.size(); ++other) {
        if (!holds_tensor(other) || !owner.is_alias_of(slots_[other].toTensor())) continue;
        autograd::impl::set_version_counter(slots_[other].toTensor(),
                                            autograd::impl::version_counter(owner));
      }
    }
  }

  NodePointer add_node(const Plan::Step& step) {
    autograd::edge_list edges;
    edges.reserve(step.inputs.size());
    for (size_t slot : step.inputs) edges.push_back(edges_[slot]);
    NodePointer node = make_node<AnfBackward>(compiled_, step.segment, std::move(edges));
    for (auto flag = step.flags.begin(); size_t slot : step.outputs) {
      const bool is_flagged = flag != step.flags.end() && flag->first == slot;
      if (is_flagged && !slots_[(flag++)->second].toScalar().toBool() && holds_tensor(slot)) {
        node->add_input_metadata(slots_[slot].toTensor());  // The next output keeps its number.
      } else {
        autograd::set_history(slots_[slot].toTensor(), node);
      }
    }
    return node;
  }

  void take_view(const Plan::Step& step, const std::optional<vm::AtenCall>& view) {
    std::vector<IValue> stack;
    for (size_t slot : step.inputs) stack.push_back(slots_[slot]);
    IValue& result = slots_[step.outputs[0]];
    if (vm::is_zero(stack[0])) {  // A backward's gradient that is absent on the path taken.
      result = vm::zero();
      return;
    }
    result = view ? (*view)(stack) : stack[0].toTupleRef().elements().at(stack[1].toInt());
    // These two have gradient kernels of PyTorch's, where only their aliasing is wanted.
    if (step.view->name != "diagonal" && step.view->name != "unfold") return;
    const at::Tensor& base = slots_[step.inputs[0]].toTensor();
    const at::Tensor& taken = result.toTensor();
    if (base.is_non_overlapping_and_dense())
      result = base.as_strided(taken.sizes(), taken.strides(), taken.storage_offset());
  }

  std::span<const vm::Register> new_values() const {
    return static_cast<vm::Holder&>(*slots_[plan_.new_values].toCapsule()).entries();
  }

  void write(const Plan::Step& step) {
    const at::Tensor& argument = slots_[step.inputs[0]].toTensor();
    slots_[step.outputs[0]] = argument;
    const vm::Register* listed = step.entry ? &new_values()[*step.entry] : nullptr;
    if (listed && !is_taped_ && move_bytes(*listed, argument)) {
      if (step.bumps_version) argument.unsafeGetTensorImpl()->bump_version();
      return;
    }
    const at::Tensor value = (listed ? listed->value() : slots_[step.inputs[1]]).toTensor();
    const c10::AutoGradMode mode(step.is_differentiable);
    std::optional<at::AutoDispatchBelowADInplaceOrView> unversioned;
    if (!step.is_differentiable && !step.bumps_version) unversioned.emplace();
    // An expanded argument changes only through another that it overlaps, which is written too.
    if (step.bumps_version || at::has_internal_overlap(argument) != at::MemOverlap::Yes)
      argument.copy_(value);
  }

  const std::shared_ptr<const Compiled>& compiled_;
  const Plan& plan_;
  const bool is_taped_ = c10::impl::tls_is_dispatch_key_included(kTapeKey);  // It sees each write.
  std::vector<IValue> slots_;
  vm::DrawLog* draws_;
  std::vector<autograd::Edge> edges_;  // Of each slot.
};

}  // namespace

std::vector<IValue> call(const std::shared_ptr<const Compiled>& compiled,
                         std::vector<IValue> arguments) {
  if (!compiled->plan.uses_taylor_mode) return Call(compiled, std::move(arguments)).run();
  vm::DrawLog draws;
  try {
    return Call(compiled, arguments, &draws).run();
  } catch (const vm::Exit& exit) {
    if (exit.number != taylor::kNotFinite) throw;
  }
  return Call(compiled->in_reverse_mode(), std::move(arguments), &draws).run();
}

}  // namespace anf
