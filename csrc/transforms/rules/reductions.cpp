// Sums, extrema, products, moments and their running forms.
#include <cmath>

#include "transforms/rules/reduction.h"

namespace anf::rules {
namespace {

Expr flip(const Expr& x, int64_t dim) { return x.call("flip", {List{dim}}); }

// A negative count takes elements off.
Expr pad_ends(const Expr& x, int64_t dim, int64_t before, int64_t after, double fill) {
  std::vector<int64_t> pad(2 * (x.rank() - dim));
  pad[pad.size() - 2] = before;
  pad[pad.size() - 1] = after;
  return x.call("constant_pad_nd", {pad, fill});
}

// Moves the elements along `dim` towards its end, or its start if `steps` is negative.
Expr shift(const Expr& x, int64_t dim, int64_t steps, double fill) {
  return pad_ends(x, dim, steps, -steps, fill);
}

// The result is empty if there is nothing to average, and then any divisor but 0 will do.
Expr mean_gradient(const Reduction& reduction, const Expr& dout) {
  return reduction.spread(dout / call("num.max", {reduction.count(), 1}));
}

void define_sums(Registry& rules) {
  rules.define({"sum", "sum.dim_IntList"}).wrt("self", [](Bprop& g) {
    return Reduction(g).spread(g.dout);
  });
  rules.define({"mean", "mean.dim"}).wrt("self", [](Bprop& g) {
    return mean_gradient(Reduction(g), g.dout);
  });
  rules.define("sum_to_size").wrt("self", [](Bprop& g) {
    return expand(g.dout, g["self"].sizes());
  });
  rules.define("nansum").wrt(
      "self", [](Bprop& g) { return where(is_nan(g["self"]), 0, Reduction(g).aligned(g.dout)); });
  rules.define("logsumexp").wrt("self", [](Bprop& g) {
    const Reduction reduction(g);
    return reduction.aligned(g.dout) * conj((g["self"] - reduction.aligned(g.out)).call("exp"));
  });
}

// Nothing equals a NaN, so one makes the gradient of its whole slice NaN.
Expr extremum_gradient(Bprop& g, const Expr& out, const Expr& dout) {
  if (dout.is_zero()) return dout;
  const Reduction reduction(g);
  const Expr winners = eq(g["self"], reduction.aligned(out));
  return reduction.share(dout, winners) * indicator(winners, dout);
}

// Ties share the gradient equally.
void define_extrema(Registry& rules) {
  rules.define({"amax", "amin"}).wrt("self", [](Bprop& g) {
    return extremum_gradient(g, g.out, g.dout);
  });
  rules.define("aminmax").wrt("self", [](Bprop& g) {
    return accumulate(extremum_gradient(g, g.out[0], g.dout[0]),
                      extremum_gradient(g, g.out[1], g.dout[1]));
  });
  rules.define({"max", "min", "median", "nanmedian"}).wrt("self", [](Bprop& g) {
    const Expr x = g["self"];
    const Expr winners = either(eq(x, g.out), both(is_nan(x), is_nan(g.out)));
    return where(winners, Reduction(g).share(g.dout, winners), 0);
  });
}

// The product of the elements before each one.
Expr product_before(const Expr& x, int64_t dim) {
  // Unlike a shift, this adds an element before it takes one off, since there may be none.
  return pad_ends(pad_ends(x, dim, 1, 0, 1), dim, 0, -1, 1).call("cumprod", {dim});
}

// The product of all the others. Dividing the result by each element would fail at zeros.
Expr product_of_others(const Expr& x, int64_t dim) {
  return product_before(x, dim) * flip(product_before(flip(x, dim), dim), dim);
}

Expr prod_gradient(Bprop& g) {
  const Expr x = promoted(g["self"], g.out);
  const Expr dout = Reduction(g).aligned(g.dout);
  if (x.rank() == 0) return dout;
  if (x.numel().equals(0)) return zero_gradient(dout, x);
  if (g.has("dim")) return dout * conj(product_of_others(x, x.wrap(g["dim"].integer())));
  return dout * conj(reshape(product_of_others(reshape(x, List{-1}), 0), x.sizes()));
}

// Solves s[k] = terms[k] + links[k] s[k + 1] along `dim`. Each step doubles the span that s covers.
// It never divides, so it is right at zeros to every order.
Expr solve_backwards(Expr terms, Expr links, int64_t dim, int64_t length) {
  for (int64_t span = 1; span < length; span *= 2) {
    terms = terms + links * shift(terms, dim, -span, 0);
    links = links * shift(links, dim, -span, 0);
  }
  return terms;
}

bool is_trivial_scan(const Expr& x) { return x.numel().equals(0) || x.numel().equals(1); }

// out[k] = out[k - 1] x[k]
Expr cumprod_gradient(Bprop& g) {
  const Expr x = conj(promoted(g["self"], g.out));
  if (is_trivial_scan(x)) return g.dout;
  const int64_t dim = x.wrap(g["dim"].integer());
  const Expr total = solve_backwards(g.dout, shift(x, dim, -1, 0), dim, x.size(dim).integer());
  return total * shift(conj(g.out), dim, 1, 1);
}

// out[k] = logaddexp(out[k - 1], x[k])
Expr logcumsumexp_gradient(Bprop& g) {
  const Expr x = g["self"];
  if (is_trivial_scan(x)) return g.dout;
  const int64_t dim = x.wrap(g["dim"].integer());
  const Expr links = shift((shift(g.out, dim, 1, -INFINITY) - g.out).call("exp"), dim, -1, 0);
  return solve_backwards(g.dout, conj(links), dim, x.size(dim).integer()) *
         conj((x - g.out).call("exp"));
}

void define_scans(Registry& rules) {
  rules.define("cumsum").wrt("self", [](Bprop& g) {
    const int64_t dim = g["dim"].integer();
    return flip(flip(g.dout, dim).call("cumsum", {dim}), dim);
  });
  rules.define({"prod", "prod.dim_int"}).wrt("self", prod_gradient);
  rules.define("cumprod").wrt("self", cumprod_gradient);
  rules.define({"logcumsumexp", "_logcumsumexp"}).wrt("self", logcumsumexp_gradient);
}

Expr variance_gradient(Bprop& g, const Expr& dout) {
  if (dout.is_zero()) return dout;
  const Expr x = g["self"];
  const Reduction reduction(g);
  const Expr freedom =
      reduction.count() - (g["correction"].is_none() ? g.constant(1) : g["correction"]);
  const Expr centred = x - reduction.mean(x);
  if ((g["dim"].is_none() || x.rank() == 0) && (freedom <= 0).equals(true)) {
    return dout * where(eq(centred, 0), full(List(), NAN, dout), INFINITY);
  }
  return reduction.aligned(dout / (0.5 * freedom)) * centred;
}

// Constant data have no gradient.
Expr deviation_gradient(Bprop& g, const Expr& out, const Expr& dout) {
  return variance_gradient(g, where(eq(out, 0), 0, dout / (2 * out)));
}

void define_moments(Registry& rules) {
  rules.define("var.correction").wrt("self", [](Bprop& g) { return variance_gradient(g, g.dout); });
  rules.define("std.correction").wrt("self", [](Bprop& g) {
    return deviation_gradient(g, g.out, g.dout);
  });
  rules.define("var_mean.correction").wrt("self", [](Bprop& g) {
    return accumulate(variance_gradient(g, g.dout[0]), mean_gradient(Reduction(g), g.dout[1]));
  });
  rules.define("std_mean.correction").wrt("self", [](Bprop& g) {
    return accumulate(deviation_gradient(g, g.out[0], g.dout[0]),
                      mean_gradient(Reduction(g), g.dout[1]));
  });
}

}  // namespace

void define_reductions(Registry& rules) {
  define_sums(rules);
  define_extrema(rules);
  define_scans(rules);
  define_moments(rules);
  define_norms(rules);
}

}  // namespace anf::rules
