#include "ops/traits.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "ops/elementwise.h"
#include "ops/updates.h"

namespace anf {
namespace {

using TraitTable = std::unordered_map<std::string_view, Traits>;

struct ScatterRow {
  std::string_view name;
  const char* in_place;
  ScatterTraits traits;
};

constexpr auto kScatterRows = std::to_array<ScatterRow>({
    {"index_put", "index_put_", {Indexing::Subscripts}},
    {"index_add", "index_add_", {Indexing::Slices, true}},
    {"index_copy", "index_copy_", {Indexing::Slices}},
    {"index_fill.int_Scalar", "index_fill_.int_Scalar", {Indexing::Slices}},
    {"index_fill.int_Tensor", "index_fill_.int_Tensor", {Indexing::Slices}},
    {"index_reduce", "index_reduce_", {Indexing::Slices}},
    {"scatter.src", "scatter_.src", {Indexing::Elements}},
    {"scatter.value", "scatter_.value", {Indexing::Elements}},
    {"scatter_add", "scatter_add_", {Indexing::Elements, true}},
    {"scatter_reduce.two", "scatter_reduce_.two", {Indexing::Elements}},
    {"put", "put_", {Indexing::Flat}},
});

TraitTable make_trait_table() {
  using enum Family;
  TraitTable table;
  const auto rows = [&](const Traits& traits, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) table[name] = traits;
  };
  // clang-format off
  rows({Elementwise}, {"floor_divide"});  // The rest are in elementwise.cpp, with their formulas.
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
  rows({Concat}, {"cat", "stack"});
  rows({Embed}, {"select_backward", "slice_backward", "diagonal_backward"});
  rows({.reads_storage = true}, {"as_strided", "as_strided_copy", "as_strided_scatter"});
  // clang-format on
  for (const ScatterRow& row : kScatterRows) {
    table[row.name] = {.family = Scatter, .in_place = row.in_place};
  }
  return table;
}

}  // namespace

Traits traits_of(std::string_view name, bool is_tagged_pointwise) {
  static const TraitTable table = make_trait_table();
  if (const auto row = table.find(name); row != table.end()) return row->second;
  return elementwise_traits(name).value_or(
      Traits{is_tagged_pointwise ? Family::Elementwise : Family::Other});
}

ScatterTraits scatter_traits(const Primitive& primitive) {
  const auto* row = std::ranges::find(kScatterRows, primitive.name, &ScatterRow::name);
  return row == kScatterRows.end() ? ScatterTraits() : row->traits;
}

}  // namespace anf
