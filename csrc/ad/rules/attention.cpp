// Fused attention: out = softmax(scale * query key^T + mask) value.
//
// The first derivative is ATen's fused kernel. That kernel's rule builds the attention weights
// again from query and key, which takes memory for all of them but is right to any order.
#include <limits>

#include "ad/rules/backward.h"
#include "ad/rules/rules.h"

namespace anf::rules {
namespace {

const Rule::Names kInputs = {"query", "key", "value"};

Expr transposed(const Expr& x) { return x.call("transpose.int", {1, 2}); }
Expr times(const Expr& a, const Expr& b) { return call("bmm", {a, b}); }

// As a batch of matrices, one for each key head. The query heads that share a key head are stacked.
Expr as_matrices(Bprop& g, const Expr& x, const Expr& like) {
  const Expr key = g["key"];
  const Expr rows = call("num.floordiv", {like.size(1), key.size(1)}) * like.size(2);
  return reshape(widened(x), List{key.size(0) * key.size(1), rows, like.size(3)});
}

Expr attention_weights(Bprop& g, const Expr& stacked_scores, const Expr& mask) {
  const Expr query = g["query"];
  const Expr rows = query.size(2);
  const Expr columns = g["key"].size(2);
  Expr scores = reshape(stacked_scores, List{query.size(0), query.size(1), rows, columns});
  if (!mask.is_none()) scores = scores + mask;
  if (g["is_causal"].boolean()) {
    const double hidden = -std::numeric_limits<double>::infinity();
    scores = scores + full(List{rows, columns}, hidden, scores).call("triu", {1});
  }
  return reshape(scores.call("_safe_softmax", {-1}), stacked_scores.sizes());
}

// The kernel is a transposed differential, so its douts are changes (dq, dk, dv) in the inputs, and
// this is the gradient of <grad_out, the change in out>.
std::vector<Expr> kernel_rule(Bprop& g) {
  if (g["dropout_p"].real() != 0) throw NotCovered("its dropout mask isn't kept");
  const auto stacked = [&](const Expr& x, const char* like) { return as_matrices(g, x, g[like]); };
  const Expr q = stacked(g["query"], "query");
  const Expr k = stacked(g["key"], "key");
  const Expr v = stacked(g["value"], "value");
  const Expr dy = stacked(g["grad_out"], "grad_out");
  const Expr dq = stacked(g.dout[0], "query");
  const Expr dk = stacked(g.dout[1], "key");
  const Expr dv = stacked(g.dout[2], "value");
  const Expr scale = g["scale"].is_none() ? 1 / call("num.sqrt", {q.size(2)}) : g["scale"];

  const Expr p = attention_weights(g, times(q, transposed(k)) * scale, g["attn_mask"]);
  const auto centered = [&](const Expr& x) { return x - sum(x * p, {2}, true); };
  const Expr change =
      centered(accumulate(times(dq, transposed(k)), times(q, transposed(dk))) * scale);
  const Expr slope = centered(times(dy, transposed(v)));
  const Expr dp = p * change;
  const Expr first = p * slope;  // The first derivative in the scores.
  const Expr second = p * centered(accumulate(slope * change, times(dy, transposed(dv))));

  const auto unstacked = [&](const Expr& x, const char* like) {
    return reshape(x, g[like].sizes());
  };
  return {unstacked(accumulate(times(dp, v), times(p, dv)), "grad_out"),
          unstacked(accumulate(times(second, k), times(first, dk)) * scale, "query"),
          unstacked(accumulate(times(transposed(second), q), times(transposed(first), dq)) * scale,
                    "key"),
          unstacked(times(transposed(dp), dy), "value")};
}

}  // namespace

void define_attention(Registry& rules) {
  rules.define("_scaled_dot_product_flash_attention_for_cpu")
      .only_results({0})
      .wrt_all(kInputs, [](Bprop& g) {
        return leading(
            call_like(g, g.primitive.name + "_backward",
                      {{"grad_out", g.dout[0]}, {"out", g.out[0]}, {"logsumexp", g.out[1]}}),
            3);
      });
  rules.define("_scaled_dot_product_flash_attention_for_cpu_backward")
      .constant_in({"out", "logsumexp"})
      .wrt_all({"grad_out", "query", "key", "value"}, kernel_rule);
}

}  // namespace anf::rules
