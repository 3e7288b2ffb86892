// Rows looked up in a table, one by one or reduced in bags.
#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

constexpr int64_t kMaxMode = 2;

void require_dense(Bprop& g) {
  if (g["sparse"].boolean()) throw NotCovered("its gradient is sparse");
}

// The rows of `table` that the call looks up, with zeros for padding.
Expr rows_of(Bprop& g, const Expr& table) {
  const Expr rows = table.call("embedding", {g["indices"]});
  if (g["padding_idx"].equals(-1)) return rows;
  return where(unsqueeze(eq(g["indices"], g["padding_idx"]), -1), 0, rows);
}

Expr embedding_gradient(Bprop& g) {
  require_dense(g);
  return g.dout.call("embedding_dense_backward", {g["indices"], g["weight"].size(0),
                                                  g["padding_idx"], g["scale_grad_by_freq"]});
}

Expr embedding_backward_gradient(Bprop& g) {
  const Expr rows = rows_of(g, g.dout);
  if (!g["scale_grad_by_freq"].boolean()) return rows;
  const Expr counts = zeros(List{g["num_weights"], 1}, g.out)
                          .call("index_put", {List{g["indices"]}, full(List(), 1, g.out), true});
  return rows / counts.call("embedding", {g["indices"]});
}

void require_unscaled(Bprop& g) {
  if (g["scale_grad_by_freq"].boolean()) throw NotCovered("it scales by frequency");
}

// For each index, its row of `table` dotted with its bag's row of `bags`.
Expr sample_products(Bprop& g, const Expr& table, const Expr& bags) {
  const Expr offsets = g["offsets"];
  const Expr samples =
      call("arange", {g["indices"].size(0), offsets.dtype(), None{}, offsets.device()});
  const Expr owners = offsets.call("searchsorted.Tensor", {samples, false, true}) - 1;
  return sum(rows_of(g, table) * bags.call("index_select", {0, owners}), {1});
}

Expr bag_gradient(Bprop& g) {
  require_dense(g);
  return g.dout[0].call(
      "_embedding_bag_backward",
      {g["indices"], g["offsets"], g.out[1], g.out[2], g.out[3], g["weight"].size(0),
       g["scale_grad_by_freq"], g["mode"], false, g["per_sample_weights"], g["padding_idx"]});
}

Expr bag_backward_gradient(Bprop& g) {
  require_unscaled(g);
  if (g["mode"].integer() == kMaxMode) {
    const Expr winners = cast(g["maximum_indices"], DType::Long).call("clamp_min", {0});
    const Expr bag_sizes = slice(g["bag_size"], 0, 0, winners.size(0));
    return where(unsqueeze(bag_sizes > 0, 1), g.dout.call("gather", {0, winners}), 0);
  }
  const Expr bags =
      g.dout.call("_embedding_bag", {g["indices"], g["offsets"], false, g["mode"], false,
                                     g["per_sample_weights"], false, g["padding_idx"]})[0];
  // A last offset that only marks the end has made one bag too many.
  return slice(bags, 0, 0, g["grad"].size(0));
}

}  // namespace

void define_embeddings(Registry& rules) {
  rules.define("embedding").wrt("weight", embedding_gradient);
  rules.define("embedding_dense_backward").wrt("grad_output", embedding_backward_gradient);

  rules.define("_embedding_bag")
      .only_results({0})
      .wrt("weight", bag_gradient)
      .wrt("per_sample_weights",
           [](Bprop& g) { return sample_products(g, g["weight"], g.dout[0]); });
  rules.define("_embedding_bag_backward")
      .wrt("grad", bag_backward_gradient)
      .wrt("per_sample_weights", [](Bprop& g) {
        require_unscaled(g);
        return sample_products(g, g.dout, g["grad"]);
      });
}

}  // namespace anf::rules
