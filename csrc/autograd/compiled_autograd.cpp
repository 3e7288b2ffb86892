// Our node under PyTorch's compiled autograd, which turns a whole backward pass into one graph.
//
// The node is one opaque call there. That graph is cached, takes only tensors, and runs after every
// node has been released. So the call's operand is a ticket: a tensor that owns a copy of the node.
#include <ATen/ops/from_blob.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "autograd/node.h"

namespace anf {
namespace {

namespace dynamo = torch::dynamo::autograd;

void delete_ticket(void* node) { delete static_cast<NodePointer*>(node); }

at::Tensor ticket_for(NodePointer node) {
  auto* owned = new NodePointer(std::move(node));
  return at::for_blob(owned, {1}).context(owned, delete_ticket).options(at::kByte).make_tensor();
}

torch::autograd::variable_list redeem(const torch::autograd::variable_list& douts,
                                      const std::vector<IValue>& operands) {
  const auto* node =
      operands.at(0).toTensor().storage().data_ptr().cast_context<NodePointer>(delete_ticket);
  TORCH_CHECK(node, "compiled autograd has replaced an operand of AnfBackward");
  return (**node)(torch::autograd::variable_list(douts));
}

}  // namespace

void AnfBackward::compiled_args(dynamo::CompiledNodeArgs& args) const {
  auto copy = make_node<AnfBackward>(compiled_, segment_, torch::autograd::edge_list(next_edges()));
  // These take the node's lock, but change nothing that a caller could see.
  auto* self = const_cast<AnfBackward*>(this);
  copy->is_restored_ = self->restore_changed();
  for (const IValue& value : self->unpack(false)) {
    const bool is_tensor = value.isTensor() && value.toTensor().defined();
    copy->saved_.emplace_back(is_tensor ? IValue(without_history(value.toTensor())) : value);
  }
  ticket_ = ticket_for(std::move(copy));
  args.collect(ticket_);
}

torch::autograd::variable_list AnfBackward::apply_with_saved(
    const torch::autograd::variable_list& douts, dynamo::SwapSavedVariables& saved) {
  saved.before(ticket_);
  const auto& python = dynamo::getPyCompilerInterface();
  const std::string function =
      python->bind_function(saved.get_py_compiler(), name(), redeem, {at::TensorType::get()},
                            /*is_custom_function=*/true, /*is_traceable=*/false);
  using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
  auto gradients = python->call_function(
      saved.get_py_compiler(), "apply_functional", function, douts, {ticket_},
      dynamo::IValuePacker<Metadata>::pack(dynamo::get_input_metadata(next_edges())));
  saved.after(ticket_);
  return gradients;
}

}  // namespace anf
