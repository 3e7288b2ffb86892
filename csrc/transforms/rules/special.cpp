// Error, gamma and Bessel functions, and the terms of entropies. All of them are real.
#include <cmath>
#include <limits>
#include <numbers>

#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;
constexpr double kRootTwoPi = std::numbers::sqrt2 / std::numbers::inv_sqrtpi;

Expr exp(const Expr& x) { return x.call("exp"); }

void define_error_functions(Registry& rules) {
  rules.define("erf").wrt("self",
                          [](Bprop& g) { return g.dout * (kErfSlope * exp(-square(g["self"]))); });
  rules.define("erfc").wrt(
      "self", [](Bprop& g) { return g.dout * (-kErfSlope * exp(-square(g["self"]))); });
  rules.define("special_erfcx").wrt("self", [](Bprop& g) {
    return g.dout * (2 * g["self"] * g.out - kErfSlope);
  });
  // PyTorch saves the input here, so the result may have been overwritten.
  rules.define("erfinv").wrt("self", [](Bprop& g) {
    return g.dout * (exp(square(g["self"].call("erfinv"))) / kErfSlope);
  });
  rules.define("special_ndtri").wrt("self", [](Bprop& g) {
    return g.dout * (kRootTwoPi * exp(0.5 * square(g.out)));
  });
  rules.define("special_log_ndtr").wrt("self", [](Bprop& g) {
    return g.dout * (exp(-0.5 * square(g["self"]) - g.out) / kRootTwoPi);
  });
}

// The density at `other` of the gamma distribution whose shape is `self`.
Expr gamma_density(Bprop& g) {
  const Expr shape = g["self"];
  const Expr x = g["other"];
  return exp((shape - 1) * x.call("log") - x - shape.call("lgamma"));
}

void define_gamma_functions(Registry& rules) {
  rules.define("lgamma").wrt("self", [](Bprop& g) { return g.dout * g["self"].call("digamma"); });
  rules.define({"digamma", "polygamma"}).wrt("self", [](Bprop& g) {
    const Expr order = g.has("n") ? g["n"] : g.constant(0);
    return g.dout * call("polygamma", {order + 1, g["self"]});
  });

  // out = Σ lgamma(self - j / 2) over j < p, plus a constant
  rules.define("mvlgamma").wrt("self", [](Bprop& g) {
    Expr slope = g["self"].call("digamma");
    for (int64_t j = 1; j < g["p"].integer(); ++j) {
      slope = slope + (g["self"] - 0.5 * static_cast<double>(j)).call("digamma");
    }
    return g.dout * slope;
  });

  // No operator gives the derivatives of these in their first argument.
  rules.define("igamma").wrt("other", [](Bprop& g) { return g.dout * gamma_density(g); });
  rules.define("igammac").wrt("other", [](Bprop& g) { return -g.dout * gamma_density(g); });
  rules.define({"special_zeta", "special_zeta.self_scalar"}).wrt("other", [](Bprop& g) {
    const Expr s = promoted(g["self"], g.out);
    return -g.dout * s * call("special_zeta", {s + 1, g["other"]});
  });
}

// The slopes of I₁ and its scaled form divide by x, and tend to 1/2 at 0.
Expr first_order_bessel(Bprop& g, Expr (*slope)(const Expr& x, const Expr& y)) {
  const double tiny = g.out.dtype() == DType::Double ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon();
  const Expr regular = g["self"].call("abs") > tiny;
  return g.dout * where(regular, slope(where(regular, g["self"], tiny), g.out), 0.5);
}

void define_bessel_functions(Registry& rules) {
  rules.define("i0").wrt("self", [](Bprop& g) { return g.dout * g["self"].call("special_i1"); });
  rules.define("special_i0e").wrt("self", [](Bprop& g) {
    return g.dout * (g["self"].call("special_i1e") - g["self"].call("sgn") * g.out);
  });
  rules.define("special_i1").wrt("self", [](Bprop& g) {
    return first_order_bessel(g, [](auto& x, auto& y) { return x.call("i0") - y / x; });
  });
  rules.define("special_i1e").wrt("self", [](Bprop& g) {
    return first_order_bessel(
        g, [](auto& x, auto& y) { return x.call("special_i0e") - y * (x.call("sgn") + 1 / x); });
  });
}

// out = self log(other + shift), or 0 where self is 0. `name` is the overload on two tensors.
void define_weighted_log(Rule& rule, const char* name, int shift) {
  rule.wrt("self", [=](Bprop& g) {
    const Expr y = promoted(g["other"], g.out);
    return where(both(eq(g["self"], 0), y <= -shift), 0, g.dout.call(name, {y}));
  });
  rule.wrt("other", [=](Bprop& g) {
    return g.dout * g["self"] / (shift == 0 ? g["other"] : g["other"] + shift);
  });
}

void define_entropies(Registry& rules) {
  define_weighted_log(rules.define({"xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other"}),
                      "xlogy.Tensor", 0);
  define_weighted_log(rules.define({"special_xlog1py", "special_xlog1py.self_scalar",
                                    "special_xlog1py.other_scalar"}),
                      "special_xlog1py", 1);

  rules.define("special_entr").wrt("self", [](Bprop& g) {
    return g.dout * (-1 - g["self"].call("log"));
  });

  // With `eps` the input is clamped first. Without, it must be a probability.
  rules.define("logit").wrt("self", [](Bprop& g) {
    const Expr x = g["self"];
    const bool clamps = !g["eps"].is_none();
    const Expr margin = clamps ? g["eps"] : g.constant(0);
    return where(both(x >= margin, x <= 1 - margin), g.dout / (x * (1 - x)), clamps ? 0.0 : NAN);
  });
}

}  // namespace

void define_special(Registry& rules) {
  define_error_functions(rules);
  define_gamma_functions(rules);
  define_bessel_functions(rules);
  define_entropies(rules);
}

}  // namespace anf::rules
