// Fused attention: out = softmax(scale * query key^T + mask) value.
//
// The first derivative is ATen's fused kernel. That kernel's rule builds the attention weights
// again from query and key, which takes memory for all of them but is right to any order.
#include <limits>

#include "transforms/rules/backward.h"
#include "transforms/rules/rules.h"

namespace anf::rules {
namespace {

const Rule::Names kAttentionInputs = {"query", "key", "value"};
const Rule::Names kInputsAndBias = {"query", "key", "value", "attn_bias"};

Expr batch_transposed(const Expr& x) { return x.call("transpose.int", {1, 2}); }
Expr batch_product(const Expr& a, const Expr& b) { return call("bmm", {a, b}); }

// As a batch of matrices, one for each key head. The query heads that share a key head are stacked.
Expr as_matrices(Bprop& g, const Expr& x, const Expr& like) {
  const Expr key = g["key"];
  const Expr rows = call("num.floordiv", {like.size(1), key.size(1)}) * like.size(2);
  return reshape(widened(x), List{key.size(0) * key.size(1), rows, like.size(3)});
}

// What is added to the scores. Each kernel has its own name for it, or takes none.
Expr mask_of(Bprop& g) {
  if (g.has("attn_mask")) return g["attn_mask"];
  return g.has("attn_bias") ? g["attn_bias"] : g.constant(None{});
}

List score_sizes(Bprop& g) {
  return {g["query"].size(0), g["query"].size(1), g["query"].size(2), g["key"].size(2)};
}

Expr attention_weights(Bprop& g, const Expr& stacked_scores) {
  Expr scores = reshape(stacked_scores, score_sizes(g));
  if (const Expr mask = mask_of(g); !mask.is_none()) scores = scores + mask;
  if (g["is_causal"].boolean()) {
    const Expr rows = scores.size(2);
    const Expr columns = scores.size(3);
    // CUDA's flash kernel lines the last query up with the last key, and the others the first.
    const bool is_flash = g.primitive.name == "_scaled_dot_product_flash_attention_backward";
    const Expr first_hidden = is_flash ? columns - rows + 1 : g.constant(1);
    const double hidden = -std::numeric_limits<double>::infinity();
    scores = scores + full(List{rows, columns}, hidden, scores).call("triu", {first_hidden});
  }
  return reshape(scores.call("_safe_softmax", {-1}), stacked_scores.sizes());
}

// The kernel is a batch_transposed differential, so its douts are changes (dq, dk, dv, dmask) in
// the inputs, and this is the gradient of <grad_out, the change in out>.
std::vector<Expr> attention_rule(Bprop& g) {
  if (g["dropout_p"].real() != 0) throw NotCovered("its dropout mask isn't kept");
  const auto stacked = [&](const Expr& x, const char* like) { return as_matrices(g, x, g[like]); };
  const Expr q = stacked(g["query"], "query");
  const Expr k = stacked(g["key"], "key");
  const Expr v = stacked(g["value"], "value");
  const char* grad_out = g.has("grad_out") ? "grad_out" : "grad_out_";
  const Expr dy = stacked(g[grad_out], grad_out);
  const Expr dq = stacked(g.dout[0], "query");
  const Expr dk = stacked(g.dout[1], "key");
  const Expr dv = stacked(g.dout[2], "value");
  const Expr scale = g["scale"].is_none() ? 1 / call("num.sqrt", {q.size(2)}) : g["scale"];

  const Expr p = attention_weights(g, batch_product(q, batch_transposed(k)) * scale);
  const bool has_dmask = g.has("grad_input_mask") && g["grad_input_mask"][3].boolean();
  const Expr dmask =
      has_dmask ? reshape(expand(widened(g.dout[3]), score_sizes(g)), p.sizes()) : g.absent();
  const auto centered = [&](const Expr& x) { return x - sum(x * p, {2}, true); };
  const Expr change = centered(accumulate(
      accumulate(batch_product(dq, batch_transposed(k)), batch_product(q, batch_transposed(dk))) *
          scale,
      dmask));
  const Expr slope = centered(batch_product(dy, batch_transposed(v)));
  const Expr dp = p * change;
  const Expr first = p * slope;  // The first derivative in the scores.
  const Expr second =
      p * centered(accumulate(slope * change, batch_product(dy, batch_transposed(dv))));

  const auto unstacked = [&](const Expr& x, const char* like) {
    return reshape(x, g[like].sizes());
  };
  const Expr in_grad_out =
      unstacked(accumulate(batch_product(dp, v), batch_product(p, dv)), grad_out);
  return {
      in_grad_out,
      in_grad_out,
      unstacked(accumulate(batch_product(second, k), batch_product(first, dk)) * scale, "query"),
      unstacked(accumulate(batch_product(batch_transposed(second), q),
                           batch_product(batch_transposed(first), dq)) *
                    scale,
                "key"),
      unstacked(batch_product(batch_transposed(dp), dy), "value"),
      reshape(second, score_sizes(g))};
}

// CUDA's flash kernel and cuDNN's have the same results. The seed lets backward repeat the dropout.
std::vector<Expr> flash_rule(Bprop& g) {
  return leading(call_like(g, g.primitive.name + "_backward",
                           {{"grad_out", g.dout[0]},
                            {"out", g.out[0]},
                            {"logsumexp", g.out[1]},
                            // Forward leaves these undefined, which would read as absent gradients.
                            {"cum_seq_q", None{}},
                            {"cum_seq_k", None{}},
                            {"max_q", g["query"].size(2)},
                            {"max_k", g["key"].size(2)},
                            {"philox_seed", g.out[6]},
                            {"philox_offset", g.out[7]}}),
                 3);
}

std::vector<Expr> efficient_rule(Bprop& g) {
  return leading(call_like(g, g.primitive.name + "_backward",
                           {{"grad_out_", g.dout[0]},
                            {"out", g.out[0]},
                            {"logsumexp", g.out[1]},
                            {"philox_seed", g.out[2]},
                            {"philox_offset", g.out[3]},
                            {"grad_input_mask", output_mask(g, kInputsAndBias)}}),
                 4);
}

}  // namespace

void define_attention(Registry& rules) {
  rules.define("_scaled_dot_product_flash_attention_for_cpu")
      .only_results({0})
      .wrt_all(kAttentionInputs, [](Bprop& g) {
        return leading(
            call_like(g, g.primitive.name + "_backward",
                      {{"grad_out", g.dout[0]}, {"out", g.out[0]}, {"logsumexp", g.out[1]}}),
            3);
      });
  rules.define({"_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"})
      .only_results({0})
      .wrt_all(kAttentionInputs, flash_rule);
  rules.define("_scaled_dot_product_efficient_attention")
      .only_results({0})
      .wrt_all(kInputsAndBias, efficient_rule);
  rules
      .define({"_scaled_dot_product_flash_attention_for_cpu_backward",
               "_scaled_dot_product_flash_attention_backward",
               "_scaled_dot_product_cudnn_attention_backward",
               "_scaled_dot_product_efficient_attention_backward"})
      .constant_in({"out", "logsumexp"})
      .wrt_all({"grad_out", "grad_out_", "query", "key", "value", "attn_bias"}, attention_rule);
}

}  // namespace anf::rules
