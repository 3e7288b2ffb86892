// Vector norms and distances. Where a norm has a kink at 0, its gradient there is 0.
#include <cmath>

#include "transforms/rules/reduction.h"

namespace anf::rules {
namespace {

// For a finite p other than 0. `norm` and `dout` broadcast against x.
Expr finite_norm_gradient(const Expr& x, double p, const Expr& norm, const Expr& dout) {
  const auto raised = [](const Expr& base, double exponent) {
    return power(base, Operand(exponent).in(base.builder()));
  };
  if (p == 1) return dout * x.call("sgn");
  if (p == 2) return dout * where(eq(norm, 0), 0, x / norm);
  const Expr magnitude = x.call("abs");
  if (p < 1) {
    const Expr slope = x.call("sgn") * where(eq(x, 0), 0, raised(magnitude, p - 1));
    return slope * dout * raised(norm, 1 - p);
  }
  const Expr slope =
      p < 2 ? x.call("sgn") * raised(magnitude, p - 1) : x * raised(magnitude, p - 2);
  return slope * where(eq(norm, 0), 0, dout / raised(norm, p - 1));
}

Expr norm_gradient(Bprop& g, const Expr& x, const Expr& order) {
  const double p = order.is_none() ? 2 : order.real();
  if (p == 0) return g.absent();
  const Reduction reduction(g, x);
  const Expr norm = reduction.aligned(g.out);
  if (!std::isinf(p)) return finite_norm_gradient(x, p, norm, reduction.aligned(g.dout));
  const Expr winners = either(eq(x.call("abs"), norm), is_nan(x));
  return x.call("sgn") * (reduction.share(g.dout, winners) * indicator(winners, g.dout));
}

// For distances over the last dimension of `differences`. Here ties each get the whole gradient.
Expr pairwise_gradient(Bprop& g, const Expr& differences) {
  const double p = g["p"].real();
  const Expr distance = unsqueeze(g.out, -1);
  const Expr dout = unsqueeze(g.dout, -1);
  if (p == 0) return zero_gradient(dout, differences);
  if (!std::isinf(p)) return finite_norm_gradient(differences, p, distance, dout);
  return where(eq(differences.call("abs"), distance), dout * differences.call("sgn"), 0);
}

std::vector<Expr> cdist_gradients(Bprop& g) {
  const Expr pairs = pairwise_gradient(g, unsqueeze(g["x1"], -2) - unsqueeze(g["x2"], -3));
  return {sum(pairs, {-2}), -sum(pairs, {-3})};
}

Expr pdist_gradient(Bprop& g) {
  const Expr x = g["self"];
  const Expr ends =
      call("triu_indices", {x.size(0), x.size(0), 1, DType::Long, None{}, x.device()});
  const Expr first = ends.call("select.int", {0, 0});
  const Expr second = ends.call("select.int", {0, 1});
  const Expr pairs = pairwise_gradient(
      g, x.call("index_select", {0, first}) - x.call("index_select", {0, second}));
  return zeros_like(x).call("index_add", {0, first, pairs}).call("index_add", {0, second, -pairs});
}

// Σ weights[i, j] (a[i] - b[j]) over j, without forming the differences.
Expr weighted_differences(const Expr& weights, const Expr& a, const Expr& b) {
  return a * sum(weights, {-1}, true) - matrix_product(weights, b);
}

std::vector<Expr> euclidean_gradients(Bprop& g) {
  const Expr weights = where(eq(g.out, 0), 0, g.dout / g.out);
  return {weighted_differences(weights, g["x1"], g["x2"]),
          weighted_differences(transposed(weights), g["x2"], g["x1"])};
}

}  // namespace

void define_norms(Registry& rules) {
  rules
      .define({"linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype",
               "norm.ScalarOpt_dim_dtype"})
      .wrt("self",
           [](Bprop& g) { return norm_gradient(g, g["self"], g[g.has("p") ? "p" : "ord"]); });

  rules.define("dist").wrt_all({"self", "other"}, [](Bprop& g) {
    const Expr gradient = norm_gradient(g, g["self"] - g["other"], g["p"]);
    return std::vector{gradient, -gradient};
  });

  rules.define("_cdist_forward").wrt_all({"x1", "x2"}, cdist_gradients);
  rules.define("_pdist_forward").wrt("self", pdist_gradient);
  rules.define("_euclidean_dist").wrt_all({"x1", "x2"}, euclidean_gradients);
}

}  // namespace anf::rules
