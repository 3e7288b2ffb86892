// Views, reductions, scans and sorts: the operators that are told which dimensions to work on.
#include "transforms/vmap/rule.h"

namespace anf::vmap {
namespace {

// A dimension that counts from the end stays as it is.
Operand shifted(const Expr& dims) {
  if (dims.type().is_number()) return dims.integer() + (dims.integer() >= 0);
  List all;
  for (const Expr& dim : dims.elements()) all.push_back(shifted(dim));
  return all;
}

void shift_dims(const Call& c, Changes& changes) {
  for (const char* name : {"dim", "dims", "dim0", "dim1", "dim2", "dimension"}) {
    if (c.is_given(name)) changes.emplace_back(name, shifted(c[name]));
  }
  if (c.has("input_sizes")) {
    changes.emplace_back("input_sizes", prefixed(c.size(), c["input_sizes"].elements()));
  }
}

// For those whose dimensions count in the result, which has more than the operand.
Expr along_new_dims(Call& c) {
  Changes changes = c.batches();
  shift_dims(c, changes);
  return c.again(changes);
}

// Calls `name` on each sample as a vector.
Expr on_vectors(Call& c, std::string_view name, const Operand& dim) {
  const Expr batch = c.batch("self");
  const Expr vectors = reshape(batch, List{c.size(), sample_numel(batch)});
  return c.shaped(c.as(name, {{"self", vectors}, {"dim", dim}, {"dims", dim}}));
}

// No list of dimensions, or an empty one, names all.
Expr reduce_as(Call& c, std::string_view name) {
  if (c.is_given("dim") && c["dim"].length() > 0) return along_dims(c);
  const Expr batch = with_rank(c.batch("self"), 1);
  const Expr result = c.as(name, {{"self", batch}, {"dim", dims_between(1, batch.rank())}});
  return c.rank("self") == 0 ? c.shaped(result) : result;
}

void define_reductions(Rules& rules) {
  rules.define(
      {"sum.dim_IntList", "mean.dim", "amax", "amin", "nansum", "logsumexp", "linalg_vector_norm",
       "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", "var.correction", "std.correction",
       "var_mean.correction", "std_mean.correction", "count_nonzero.dim_IntList"},
      [](Call& c) { return reduce_as(c, c.primitive.name); });
  rules.define({"sum"}, [](Call& c) { return reduce_as(c, "sum.dim_IntList"); });
  rules.define({"mean"}, [](Call& c) { return reduce_as(c, "mean.dim"); });
  rules.define({"max"}, [](Call& c) { return reduce_as(c, "amax"); });
  rules.define({"min"}, [](Call& c) { return reduce_as(c, "amin"); });
  rules.define({"prod"}, [](Call& c) { return on_vectors(c, "prod.dim_int", 1); });
  rules.define({"any", "all"}, [](Call& c) { return on_vectors(c, c.primitive.name + ".dim", 1); });
  rules.define({"argmax", "argmin", "aminmax"}, [](Call& c) {
    return c.is_given("dim") ? along_dims(c) : on_vectors(c, c.primitive.name, 1);
  });
  rules.define({"sum_to_size"}, [](Call& c) {
    const std::vector<Expr> sizes = c["size"].elements();
    const Expr total =
        sum(c.batch("self"), dims_between(1, 1 + c.rank("self") - std::ssize(sizes)));
    return c.again({{"self", total}, {"size", prefixed(c.size(), sizes)}});
  });
  rules.define({"trace"},
               [](Call& c) { return sum(c.batch("self").call("diagonal", {0, 1, 2}), {1}); });
}

Expr resize_rule(Call& c) {
  const std::vector<Expr> sizes = c["size"].elements();
  return c.again({{"self", c.batch("self")}, {"size", prefixed(c.size(), sizes)}});
}

void define_shapes(Rules& rules) {
  rules.define({Family::Reshape}, resize_rule);
  rules.define({"view_copy", "_reshape_copy"}, resize_rule);
  rules.define({"expand", "expand_copy"}, [](Call& c) {
    const std::vector<Expr> sizes = c["size"].elements();
    return c.again({{"self", with_rank(c.batch("self"), std::ssize(sizes))},
                    {"size", prefixed(c.size(), sizes)}});
  });
  rules.define({"repeat"}, [](Call& c) {
    const std::vector<Expr> repeats = c["repeats"].elements();
    return c.again({{"self", with_rank(c.batch("self"), std::ssize(repeats))},
                    {"repeats", prefixed(1, repeats)}});
  });
  rules.define({"squeeze"}, [](Call& c) { return c.shaped(c.batch("self")); });
  rules.define({"t"}, [](Call& c) {
    const Expr batch = c.batch("self");
    return c.rank("self") < 2 ? batch : batch.call("transpose.int", {1, 2});
  });
  rules.define({"permute"}, [](Call& c) {
    std::vector<int64_t> order = {0};
    for (const int64_t dim : c["dims"].integers()) order.push_back(dim < 0 ? dim : dim + 1);
    return c.batch("self").call("permute", {order});
  });
  rules.define({"roll"}, [](Call& c) {
    return c["dims"].length() > 0 ? along_dims(c) : on_vectors(c, "roll", List{1});
  });
}

}  // namespace

// A 0-d tensor has a dimension 0 too.
Expr along_dims(Call& c) {
  if (c.has("dim") && !c.is_given("dim")) throw NotCovered("it names no dimension");
  bool has_scalar = false;
  Changes changes = c.batches([&](const Expr& batch) {
    has_scalar |= batch.rank() == 1;
    return with_rank(batch, 1);
  });
  shift_dims(c, changes);
  return has_scalar ? c.shaped(c.again(changes)) : c.again(changes);
}

void define_dimensions(Rules& rules) {
  rules.define({Family::Split}, along_dims);
  rules.define(
      {"transpose.int", "squeeze.dim", "squeeze.dims", "slice.Tensor", "slice_scatter",
       "slice_backward", "diagonal", "diagonal_scatter", "diagonal_backward", "unfold",
       "unfold_backward", "unsafe_split.Tensor", "unsafe_split_with_sizes", "cat", "flip", "rot90"},
      along_dims);
  rules.define({"cumsum",        "cumprod",    "cummax",        "cummin",  "logcumsumexp",
                "_logcumsumexp", "sort",       "sort.stable",   "topk",    "kthvalue",
                "mode",          "median.dim", "nanmedian.dim", "max.dim", "min.dim",
                "prod.dim_int",  "any.dim",    "any.dims",      "all.dim", "all.dims"},
               along_dims);
  rules.define({"_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data",
                "_log_softmax_backward_data", "glu", "glu_backward", "linalg_cross", "_fft_c2c",
                "_fft_r2c", "_fft_c2r"},
               along_dims);
  rules.define({"unsqueeze", "stack", "diag_embed"}, along_new_dims);
  rules.define({"tril", "triu", "constant_pad_nd", "pixel_shuffle", "pixel_unshuffle"}, on_batches);
  define_reductions(rules);
  define_shapes(rules);
}

}  // namespace anf::vmap
