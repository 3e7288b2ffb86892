// Convolutions, pooling, norms, attention and losses. Most have a batch dimension of their own,
// which takes in the samples.
#include "transforms/rules/backward.h"
#include "transforms/vmap/rule.h"

namespace anf::vmap {
namespace {

Expr merged_batch(const Expr& batch) { return merged(batch); }

Expr folded(Call& c) {
  Changes changes = c.batches(merged_batch);
  if (c.has("input_size")) {
    std::vector<Expr> sizes = c["input_size"].elements();
    sizes[0] = c.size() * sizes[0];
    changes.emplace_back("input_size", sizes);
  }
  return c.shaped(c.again(changes));
}

Expr attention_rule(Call& c) {
  if (!c.is_given("attn_mask")) return folded(c);
  Changes changes = c.batches(merged_batch);
  const Expr mask = with_rank(c.batch("attn_mask"), 4);
  std::vector<Expr> sizes = mask.sizes();
  sizes[1] = c.batch("query").size(1);
  changes.emplace_back("attn_mask", merged(expand(mask, sizes)));
  return c.shaped(c.again(changes));
}

// Samples with weights of their own become groups of channels.
Expr as_groups(const Expr& batch) { return merged(moved(batch, 0, 1), 1); }
Expr from_groups(const Call& c, const Expr& x) { return moved(parted(x, 1, c.size()), 1, 0); }

// A batch of vectors, against a batch whose samples have their channels second.
Expr along_channels(const Expr& vectors, int64_t rank) {
  List sizes(rank + 1, 1);
  sizes[0] = vectors.size(0);
  sizes[2] = vectors.size(1);
  return reshape(vectors, sizes);
}

Expr convolution_rule(Call& c) {
  const Expr input = c.batch("input");
  if (c.varies("weight")) {
    return from_groups(c,
                       c.again({{"input", as_groups(input)},
                                {"weight", merged(c.batch("weight"))},
                                {"bias", c.is_given("bias") ? merged(c.batch("bias")) : c["bias"]},
                                {"groups", (c.size() * c["groups"]).integer()}}));
  }
  if (!c.varies("bias")) return c.shaped(c.again({{"input", merged(input)}}));
  return c.shaped(c.again({{"input", merged(input)}, {"bias", None{}}})) +
         along_channels(c.batch("bias"), c.rank("input"));
}

// Of a kernel that has an `output_mask`. What is not asked for is never read.
Expr masked_results(const Call& c, const std::array<std::function<Expr()>, 3>& formulas) {
  List results;
  for (const auto& formula : formulas) {
    const bool is_wanted = c["output_mask"][results.size()].boolean();
    results.push_back(is_wanted ? Operand(formula()) : Zero{});
  }
  return Operand(results).in(c.batcher.builder);
}

std::vector<bool> only(size_t result) {
  std::vector<bool> mask(3);
  mask[result] = true;
  return mask;
}

std::vector<int64_t> all_but_channels(int64_t rank) {
  std::vector<int64_t> dims = dims_between(1, rank + 1);
  std::erase(dims, 2);
  return dims;
}

Expr convolution_backward_rule(Call& c) {
  const Expr dout = c.batch("grad_output"), input = c.batch("input");
  const auto by_groups = [&](size_t result) {
    return c.again({{"grad_output", as_groups(dout)},
                    {"input", as_groups(input)},
                    {"weight", merged(c.batch("weight"))},
                    {"bias_sizes", None{}},
                    {"groups", (c.size() * c["groups"]).integer()},
                    {"output_mask", only(result)}})[result];
  };
  const auto of_input = [&] {
    if (c.varies("weight")) return from_groups(c, by_groups(0));
    const Changes changes = {
        {"grad_output", merged(dout)}, {"input", merged(input)}, {"output_mask", only(0)}};
    return parted(c.again(changes)[0], 0, c.size());
  };
  return masked_results(c, {of_input, [&] { return parted(by_groups(1), 0, c.size()); },
                            [&] { return sum(dout, all_but_channels(c.rank("input"))); }});
}

bool parameters_vary(const Call& c) { return c.varies("weight") || c.varies("bias"); }

// The kernel applies the weight and bias if they are shared. `align` has them broadcast otherwise.
Expr normalized(const Call& c, Changes changes, const std::function<Expr(const Expr&)>& align) {
  if (!parameters_vary(c)) return c.shaped(c.again(changes));
  changes.insert(changes.end(), {{"weight", None{}}, {"bias", None{}}});
  std::vector<Expr> results = c.shaped(c.again(changes)).elements();
  if (c.is_given("weight")) results[0] = results[0] * align(c.batch("weight"));
  if (c.is_given("bias")) results[0] = results[0] + align(c.batch("bias"));
  return Operand(results).in(c.batcher.builder);
}

Expr layer_norm_backward_rule(Call& c) {
  const Expr dout = c.batch("grad_out"), input = c.batch("input"), rstd = c.batch("rstd");
  const int64_t first = input.rank() - static_cast<int64_t>(c["normalized_shape"].length());
  const auto of_input = [&] {
    const Expr scaled =
        c.is_given("weight") ? dout * with_rank(c.batch("weight"), c.rank("input")) : dout;
    return c.again({{"grad_out", scaled},
                    {"input", input},
                    {"mean", c.batch("mean").call("contiguous")},
                    {"rstd", rstd.call("contiguous")},
                    {"weight", None{}},
                    {"bias", None{}},
                    {"output_mask", only(0)}})[0];
  };
  const auto of_weight = [&] {
    const Expr z = rules::standardized(input, dims_between(first, input.rank()), rstd);
    return sum(dout * z, dims_between(1, first));
  };
  return masked_results(c,
                        {of_input, of_weight, [&] { return sum(dout, dims_between(1, first)); }});
}

Expr group_norm_backward_rule(Call& c) {
  const Expr dout = c.batch("grad_out"), input = c.batch("input"), rstd = c.batch("rstd");
  const int64_t rank = c.rank("input");
  const auto dense = [](const Expr& batch) { return merged(batch).call("contiguous"); };
  const auto of_input = [&] {
    const Expr scaled =
        c.is_given("weight") ? dout * along_channels(c.batch("weight"), rank) : dout;
    const Expr gradient = c.again({{"grad_out", dense(scaled)},
                                   {"input", dense(input)},
                                   {"mean", dense(c.batch("mean"))},
                                   {"rstd", dense(rstd)},
                                   {"weight", None{}},
                                   {"N", c.size() * c["N"]},
                                   {"output_mask", only(0)}})[0];
    return parted(gradient, 0, c.size());
  };
  const auto of_weight = [&] {
    const Expr groups = reshape(input, List{c.size(), c["N"], c["group"], -1});
    const Expr z = reshape(rules::standardized(groups, {3}, rstd), input.sizes());
    return sum(dout * z, all_but_channels(rank));
  };
  return masked_results(c,
                        {of_input, of_weight, [&] { return sum(dout, all_but_channels(rank)); }});
}

void define_norms(Rules& rules) {
  rules.define({"native_layer_norm"}, [](Call& c) {
    return normalized(c, {{"input", c.batch("input")}},
                      [&](const Expr& x) { return with_rank(x, c.rank("input")); });
  });
  rules.define({"native_layer_norm_backward"}, layer_norm_backward_rule);
  rules.define({"native_group_norm"}, [](Call& c) {
    const Expr input = merged(c.batch("input")).call("contiguous");
    return normalized(c, {{"input", input}, {"N", c.size() * c["N"]}},
                      [&](const Expr& x) { return along_channels(x, c.rank("input")); });
  });
  rules.define({"native_group_norm_backward"}, group_norm_backward_rule);
  rules.define({"_native_batch_norm_legit_no_training"},
               [](Call& c) { return c.shaped(c.again({{"input", merged(c.batch("input"))}})); });
}

constexpr int64_t kNoReduction = 0, kMean = 1;

Changes unreduced(const Call& c) {
  if (c.rank("self") != c.rank("target")) throw NotCovered("it broadcasts");
  Changes changes = c.batches([&](const Expr& x) { return with_rank(x, c.rank("self")); });
  changes.emplace_back("reduction", kNoReduction);
  return changes;
}

Expr loss_rule(Call& c) {
  const Expr each = c.again(unreduced(c));
  if (c["reduction"].integer() == kNoReduction) return each;
  const Expr total = sum(each, dims_between(1, each.rank()));
  return c["reduction"].integer() == kMean ? total / sample_numel(each) : total;
}

Expr loss_backward_rule(Call& c) {
  const Expr self = c.batch("self");
  Expr dout = with_rank(c.batch("grad_output"), c.rank("self"));
  if (c["reduction"].integer() == kMean) dout = dout / sample_numel(self);
  Changes changes = unreduced(c);
  changes.emplace_back("grad_output", expand(dout, self.sizes()));
  return c.again(changes);
}

// The weight of each target, which is 0 if it is ignored.
Expr target_weights(const Call& c, const Expr& target) {
  const Expr is_ignored = eq(target, c["ignore_index"]);
  if (!c.is_given("weight")) return where(is_ignored, 0, full(List(), 1, c.batch("self")));
  const Expr weights = c["weight"].call("index.Tensor", {List{where(is_ignored, 0, target)}});
  return where(is_ignored, 0, weights.call("detach"));
}

// One row of scores has a target with no dimension.
Changes likelihood_rows(const Call& c) {
  return {{"self", merged(with_rank(c.batch("self"), 2))},
          {"target", merged(with_rank(c.batch("target"), 1))},
          {"reduction", kNoReduction}};
}

Expr likelihood_rule(Call& c) {
  const Expr target = c.batch("target");
  const std::vector<int64_t> dims = dims_between(1, target.rank());
  Expr loss = reshape(c.again(likelihood_rows(c))[0], target.sizes());
  const Expr weight = sum(target_weights(c, target), dims);
  if (c["reduction"].integer() != kNoReduction) loss = sum(loss, dims);
  if (c["reduction"].integer() == kMean) loss = loss / weight;
  return c.shaped(Operand(List{loss, weight}).in(c.batcher.builder));
}

Expr likelihood_backward_rule(Call& c) {
  const Expr target = with_rank(c.batch("target"), 1);
  Expr dout = c.batch("grad_output");
  if (c["reduction"].integer() == kMean) dout = dout / c.batch("total_weight").call("detach");
  Changes changes = likelihood_rows(c);
  const Expr each = expand(with_rank(dout, target.rank() - 1), target.sizes());
  changes.insert(changes.end(),
                 {{"grad_output", merged(each)}, {"total_weight", zeros(List(), dout)}});
  return c.shaped(c.again(changes));
}

void define_losses(Rules& rules) {
  for (const std::string name :
       {"mse_loss", "huber_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy"}) {
    rules.define({name}, loss_rule);
    rules.define({name + "_backward"}, loss_backward_rule);
  }
  rules.define({"binary_cross_entropy_with_logits"}, loss_rule);
  rules.define({"nll_loss_forward", "nll_loss2d_forward"}, likelihood_rule);
  rules.define({"nll_loss_backward", "nll_loss2d_backward"}, likelihood_backward_rule);
}

void define_images(Rules& rules) {
  const auto define = [&](const std::string& name) {
    rules.define({name, name + "_backward"}, folded);
  };
  for (const std::string dims : {"1d", "2d", "3d"}) {
    for (const char* name :
         {"reflection_pad", "replication_pad", "upsample_nearest", "_upsample_nearest_exact",
          "avg_pool", "_adaptive_avg_pool", "adaptive_max_pool", "max_unpool", "grid_sampler_"}) {
      define(name + dims);
    }
    define("max_pool" + dims + "_with_indices");
  }
  for (const char* name :
       {"upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d",
        "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}) {
    define(name);
  }
  rules.define({"im2col", "col2im", "channel_shuffle"}, folded);
}

}  // namespace

void define_layers(Rules& rules) {
  rules.define({"convolution"}, convolution_rule);
  rules.define({"convolution_backward"}, convolution_backward_rule);
  rules.define({"_scaled_dot_product_flash_attention_for_cpu",
                "_scaled_dot_product_flash_attention_for_cpu_backward"},
               attention_rule);
  define_norms(rules);
  define_losses(rules);
  define_images(rules);
}

}  // namespace anf::vmap
