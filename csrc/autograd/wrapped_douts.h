// Gradients that reach a node in a form that no compiled program takes: as a batch of vmap's, or
// with tangents. Each is taken apart into plain ones.
#pragma once

#include <c10/util/FunctionRef.h>

#include "autograd/versions.h"
#include "ir/graph.h"

namespace anf {

// A node's backward.
using Pull = c10::function_ref<torch::autograd::variable_list(torch::autograd::variable_list)>;

bool are_batched(const torch::autograd::variable_list& douts);
torch::autograd::variable_list pull_each_sample(const torch::autograd::variable_list& douts,
                                                Pull pull);

bool have_tangents(const torch::autograd::variable_list& douts);
// A backward is linear in its douts, so it maps their tangents as it maps them. A rule of the
// user's need not be, and it is an error if `forward` has one.
torch::autograd::variable_list pull_duals(const torch::autograd::variable_list& douts,
                                          Graph* forward, Pull pull);

// A sparse tensor, or one of PyTorch's zeros that have no memory, as an ordinary one.
at::Tensor as_dense(const at::Tensor& dout);

}  // namespace anf
