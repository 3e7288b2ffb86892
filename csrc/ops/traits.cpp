#include "ops/traits.h"

#include <unordered_map>

namespace anf {
namespace {

using TraitTable = std::unordered_map<std::string_view, Traits>;

TraitTable make_trait_table() {
  using enum Family;
  using enum Traits::Gives;
  TraitTable table;
  const auto rows = [&](const Traits& traits, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) table[name] = traits;
  };
  // clang-format off
  rows({Elementwise, Promoted},
       {"add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar", "rsub.Scalar", "mul.Tensor",
        "mul.Scalar", "div.Tensor", "div.Scalar", "pow.Tensor_Scalar", "pow.Tensor_Tensor",
        "maximum", "minimum", "neg", "abs", "sign", "sgn", "sqrt", "rsqrt", "reciprocal", "exp",
        "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "floor", "ceil", "relu",
        "silu", "gelu", "softplus", "where.self", "addcmul", "addcdiv", "clamp", "clamp_min",
        "clamp_max", "tanh_backward", "sigmoid_backward"});
  rows({Elementwise, Bool},
       {"lt.Tensor", "lt.Scalar", "le.Tensor", "le.Scalar", "gt.Tensor", "gt.Scalar", "ge.Tensor",
        "ge.Scalar", "eq.Tensor", "eq.Scalar", "ne.Tensor", "ne.Scalar"});
  rows({Elementwise},
       {"elu", "elu_backward", "hardtanh", "hardtanh_backward", "leaky_relu", "leaky_relu_backward",
        "softplus_backward", "silu_backward", "gelu_backward", "threshold_backward",
        "mse_loss_backward", "masked_fill.Scalar", "masked_fill.Tensor", "floor_divide"});
  rows({Alike},
       {"clone", "_to_copy", "flip", "roll", "triu", "tril", "cumsum", "cumprod", "_softmax",
        "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "empty_like",
        "rand_like", "randn_like", "fill.Scalar", "fill.Tensor"});
  rows({Fill},
       {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like",
        "new_full", "scalar_tensor"});
  rows({Range}, {"arange", "arange.start", "arange.start_step", "linspace", "logspace"});
  rows({Rearrange},
       {"alias", "t", "transpose.int", "permute", "unsqueeze", "squeeze", "squeeze.dim",
        "squeeze.dims"});
  rows({Reshape}, {"view", "_unsafe_view"});
  rows({Split}, {"split.Tensor", "split_with_sizes", "unbind.int"});
  rows({Sum}, {"sum", "sum.dim_IntList"});
  rows({Mean}, {"mean", "mean.dim"});
  rows({Largest}, {"amax", "max"});
  rows({Smallest}, {"amin", "min"});
  rows({Product}, {"mm", "bmm", "mv", "addmm"});
  rows({Gather}, {"index.Tensor", "index_select", "gather", "embedding"});
  rows({Scatter}, {"copy", "slice_scatter", "select_scatter", "diagonal_scatter"});
  rows({Join}, {"cat", "stack"});
  rows({Embed}, {"select_backward", "slice_backward", "diagonal_backward"});
  rows({.reads_storage = true}, {"as_strided", "as_strided_copy", "as_strided_scatter"});
  // clang-format on
  for (const auto& [name, in_place] : {std::pair{"index_put", "index_put_"},
                                       {"index_add", "index_add_"},
                                       {"index_copy", "index_copy_"},
                                       {"scatter.src", "scatter_.src"},
                                       {"scatter.value", "scatter_.value"},
                                       {"scatter_add", "scatter_add_"}}) {
    table[name] = {.family = Scatter, .in_place = in_place};
  }
  return table;
}

}  // namespace

Traits traits_of(std::string_view name, bool is_tagged_pointwise) {
  static const TraitTable table = make_trait_table();
  if (const auto row = table.find(name); row != table.end()) return row->second;
  return {is_tagged_pointwise ? Family::Elementwise : Family::Other};
}

}  // namespace anf
