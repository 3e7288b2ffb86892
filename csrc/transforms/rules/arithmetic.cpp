// Element-wise arithmetic, choices between operands, rounding, and the parts of complex numbers.
#include <torch/version.h>

#include <numbers>

#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

constexpr std::complex<double> kI(0, 1);

// The IR does no arithmetic on complex numbers, so those become tensors.
Expr computable(const Expr& x, const Expr& like) {
  return x.is_complex() && !x.is_tensor() ? promoted(x, like) : x;
}

void define_additions(Registry& rules) {
  rules.define({"add.Tensor", "add.Scalar"}).wrt("self", pass_through).wrt("other", [](Bprop& g) {
    return g.dout * conj(g["alpha"]);
  });

  const auto subtracted = [](Bprop& g) { return -g.dout * conj(g["alpha"]); };
  rules.define({"sub.Tensor", "sub.Scalar"}).wrt("self", pass_through).wrt("other", subtracted);
  rules.define({"rsub.Tensor", "rsub.Scalar"}).wrt("self", subtracted).wrt("other", pass_through);
  rules.define({"neg", "_neg_view"}).wrt("self", [](Bprop& g) { return -g.dout; });

  // out = self + weight (end - self)
  rules.define({"lerp.Scalar", "lerp.Tensor"})
      .wrt("self", [](Bprop& g) { return g.dout * conj(1 - computable(g["weight"], g.out)); })
      .wrt("end", [](Bprop& g) { return g.dout * conj(g["weight"]); })
      .wrt("weight", [](Bprop& g) { return g.dout * conj(g["end"] - g["self"]); });
}

Expr quotient(Bprop& g, const char* rounding) {
  return call("div.Tensor_mode", {promoted(g["self"], g.out), g["other"], rounding});
}

bool rounds(Bprop& g) { return g.has("rounding_mode") && !g["rounding_mode"].is_none(); }

void define_products_and_quotients(Registry& rules) {
  rules.define({"mul.Tensor", "mul.Scalar"})
      .wrt("self", [](Bprop& g) { return g.dout * conj(g["other"]); })
      .wrt("other", [](Bprop& g) { return g.dout * conj(g["self"]); });

  rules.define({"div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode"})
      .wrt("self",
           [](Bprop& g) {
             return rounds(g) ? zero_gradient(g.dout, g["self"]) : g.dout / conj(g["other"]);
           })
      .wrt("other", [](Bprop& g) {
        const Expr other = g["other"];
        return rounds(g) ? zero_gradient(g.dout, other) : -g.dout * conj(g["self"] / other / other);
      });

  rules.define("reciprocal").wrt("self", [](Bprop& g) { return -g.dout * conj(square(g.out)); });

  // out = self + value tensor1 tensor2
  rules.define("addcmul")
      .wrt("self", pass_through)
      .wrt("tensor1", [](Bprop& g) { return g.dout * conj(g["value"]) * conj(g["tensor2"]); })
      .wrt("tensor2", [](Bprop& g) { return g.dout * conj(g["value"]) * conj(g["tensor1"]); });

  // out = self + value tensor1 / tensor2
  rules.define("addcdiv")
      .wrt("self", pass_through)
      .wrt("tensor1", [](Bprop& g) { return g.dout * conj(g["value"]) / conj(g["tensor2"]); })
      .wrt("tensor2", [](Bprop& g) {
        return -g.dout * conj(g["value"]) * conj(g["tensor1"] / square(g["tensor2"]));
      });

  rules.define({"fmod.Tensor", "fmod.Scalar"}).wrt("self", pass_through).wrt("other", [](Bprop& g) {
    return -g.dout * quotient(g, "trunc");
  });

  rules.define({"remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"})
      .wrt("self", pass_through)
      .wrt("other", [](Bprop& g) { return -g.dout * quotient(g, "floor"); });
}

// x^0 is flat in x, even at 0.
Expr pow_base(Bprop& g) {
  const Expr x = g["self"];
  const Expr p = computable(g["exponent"], g.out);
  if (p.equals(0)) return zero_gradient(g.dout, x);
  if (p.equals(1)) return g.dout;
  if (p.is_tensor()) {
    const Expr exponent = promoted(p, g.out);
    return where(eq(exponent, 0), 0, g.dout * conj(exponent * power(x, exponent - 1)));
  }
  const Expr gradient = g.dout * conj(p * power(x, p - ne(p, 0)));
  return p.type().constant() ? gradient : where(eq(promoted(p, g.out), 0), 0, gradient);
}

// 0^p is flat in p wherever it is finite.
Expr pow_exponent(Bprop& g) {
  const Expr x = promoted(g["self"], g.out);
  const Expr p = g["exponent"];
  const Expr slope = conj(g.out * x.call("log"));
  if (g["self"].type().constant() && !g["self"].is_complex() && !g["self"].equals(0)) {
    return g.dout * slope;
  }
  const Expr finite = p.is_complex() ? both(eq(imaginary_part(p), 0), real_part(p) >= 0) : p >= 0;
  return g.dout * where(both(eq(x, 0), finite), 0, slope);
}

void define_powers(Registry& rules) {
  rules.define({"pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"})
      .wrt("self", pow_base)
      .wrt("exponent", pow_exponent);

  rules.define("sqrt").wrt("self", [](Bprop& g) { return g.dout / (2 * conj(g.out)); });
  rules.define("rsqrt").wrt(
      "self", [](Bprop& g) { return -0.5 * g.dout * conj(power(g.out, g.constant(3))); });

  // out = self 2^other
  rules.define("ldexp.Tensor")
      .wrt("self", [](Bprop& g) { return g.dout * conj(promoted(g["other"], g.out).call("exp2")); })
      .wrt("other", [](Bprop& g) { return g.dout * conj(g.out) * std::numbers::ln2; });

  rules.define("frexp.Tensor").only_results({0}).wrt("self", [](Bprop& g) {
    return g.dout[0] / promoted(g.out[1], g["self"]).call("exp2");
  });
}

bool is_given(Bprop& g, std::string_view bound) { return g.has(bound) && !g[bound].is_none(); }

// From torch 2.14 on, a clamp shares a tie with a bound that is a tensor, and gives no gradient at
// a bound that is a number. fmax and fmin have the gradients of maximum and minimum.
constexpr bool kSharesAllTies = TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 214;

// The operands of a maximum or minimum share a tie equally.
Expr unless_beaten(const Expr& dout, const Expr& is_tie, const Expr& beaten) {
  return where(beaten, 0, where(is_tie, dout * 0.5, dout));
}

Expr unless_beaten(Bprop& g, const Expr& beaten) {
  return unless_beaten(g.dout, eq(g["self"], g["other"]), beaten);
}

// Between two bounds, a tie is shared only if they leave room. Otherwise it is the value's own.
Expr share_between_bounds(Bprop& g, std::string_view operand) {
  const Expr x = g["self"];
  const Expr low = g["min"];
  const Expr high = g["max"];
  const auto unless_tied = [&](const Expr& is_tie, const Expr& otherwise) {
    return where(both(is_tie, low < high), g.dout * 0.5, otherwise);
  };
  if (operand == "min") {
    return unless_tied(eq(x, low), where(both(x < low, low <= high), g.dout, 0));
  }
  if (operand == "max") {
    const Expr wins = either(high < low, both(x > high, low <= high));
    return unless_tied(eq(x, high), where(wins, g.dout, 0));
  }
  return unless_tied(either(eq(x, low), eq(x, high)), where(either(x<low, x> high), 0, g.dout));
}

// With one bound, a clamp is a maximum or a minimum.
Expr share_of_clamp(Bprop& g, std::string_view operand) {
  const bool has_min = is_given(g, "min");
  if (has_min && is_given(g, "max")) return share_between_bounds(g, operand);
  const Expr x = g["self"];
  const Expr bound = g[has_min ? "min" : "max"];
  const bool loses_if_below = has_min == (operand == "self");
  return unless_beaten(g.dout, eq(x, bound), loses_if_below ? x < bound : x > bound);
}

void define_clamps_that_share_ties(Registry& rules) {
  rules.define({"clamp", "clamp_min", "clamp_max"}).wrt("self", [](Bprop& g) {
    const Expr x = g["self"];
    if (!is_given(g, "max")) return where(x > g["min"], g.dout, 0);
    if (!is_given(g, "min")) return where(x < g["max"], g.dout, 0);
    return where(both(x > g["min"], x < g["max"]), g.dout, 0);
  });
  rules.define({"clamp.Tensor", "clamp_min.Tensor", "clamp_max.Tensor"})
      .wrt("self", [](Bprop& g) { return share_of_clamp(g, "self"); })
      .wrt("min", [](Bprop& g) { return share_of_clamp(g, "min"); })
      .wrt("max", [](Bprop& g) { return share_of_clamp(g, "max"); });
}

// A value on a bound keeps the whole gradient. Where the bounds cross, the upper one wins.
void define_clamps(Registry& rules) {
  if (kSharesAllTies) return define_clamps_that_share_ties(rules);
  rules
      .define({"clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor", "clamp_max",
               "clamp_max.Tensor"})
      .wrt("self",
           [](Bprop& g) {
             const Expr x = g["self"];
             if (!is_given(g, "max")) return where(x >= g["min"], g.dout, 0);
             if (!is_given(g, "min")) return where(x <= g["max"], g.dout, 0);
             return where(both(x >= g["min"], x <= g["max"]), g.dout, 0);
           })
      .wrt("min",
           [](Bprop& g) {
             const Expr below = g["self"] < g["min"];
             return where(is_given(g, "max") ? both(below, g["min"] < g["max"]) : below, g.dout, 0);
           })
      .wrt("max", [](Bprop& g) {
        const Expr above = g["self"] > g["max"];
        return where(is_given(g, "min") ? either(above, g["max"] < g["min"]) : above, g.dout, 0);
      });
}

// Before 2.14, fmax and fmin give a tie to the first operand, and nothing to a NaN that they
// ignore. The first operand wins where a > b.
std::vector<Expr> to_winner(Bprop& g, const Expr& a, const Expr& b) {
  if (kSharesAllTies) return {unless_beaten(g, a < b), unless_beaten(g, a > b)};
  const Expr first = either(a >= b, is_nan(g["other"]));
  return {where(first, g.dout, 0), where(first, 0, g.dout)};
}

void define_choices(Registry& rules) {
  rules.define("where.self")
      .wrt("self", [](Bprop& g) { return where(g["condition"], g.dout, 0); })
      .wrt("other", [](Bprop& g) { return where(g["condition"], 0, g.dout); });

  rules.define({"masked_fill.Scalar", "masked_fill.Tensor"})
      .wrt("self", [](Bprop& g) { return where(g["mask"], 0, g.dout); })
      .wrt("value", [](Bprop& g) { return where(g["mask"], g.dout, 0); });

  rules.define("maximum")
      .wrt("self", [](Bprop& g) { return unless_beaten(g, g["self"] < g["other"]); })
      .wrt("other", [](Bprop& g) { return unless_beaten(g, g["self"] > g["other"]); });
  rules.define("minimum")
      .wrt("self", [](Bprop& g) { return unless_beaten(g, g["self"] > g["other"]); })
      .wrt("other", [](Bprop& g) { return unless_beaten(g, g["self"] < g["other"]); });

  rules.define("fmax").wrt_all({"self", "other"},
                               [](Bprop& g) { return to_winner(g, g["self"], g["other"]); });
  rules.define("fmin").wrt_all({"self", "other"},
                               [](Bprop& g) { return to_winner(g, g["other"], g["self"]); });

  rules.define("nan_to_num").wrt("self", [](Bprop& g) {
    const Expr x = g["self"];
    return g.dout * eq(x - x, 0);  // Only a finite number cancels itself.
  });
}

void define_rounding(Registry& rules) {
  flat_in(rules.define({"floor", "ceil", "trunc", "round", "round.decimals", "sign", "floor_divide",
                        "floor_divide.Scalar"}),
          {"self", "other"});
  rules.define("frac").wrt("self", pass_through);

  // The gradient passes straight through, wherever the second result says that nothing saturated.
  rules
      .define({"fake_quantize_per_tensor_affine_cachemask",
               "fake_quantize_per_channel_affine_cachemask",
               "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams"})
      .constant_in({"scale", "zero_point", "fake_quant_enabled"})
      .wrt("self", [](Bprop& g) { return g.dout[0] * g.out[1]; });

  flat_in(rules.define("nextafter"), {"other"}).wrt("self", [](Bprop& g) {
    return where(ne(g["self"], g["other"]), g.dout, 0);
  });
}

void define_signs(Registry& rules) {
  rules.define("abs").wrt("self", [](Bprop& g) { return g.dout * g["self"].call("sgn"); });

  flat_in(rules.define({"copysign.Tensor", "copysign.Scalar"}), {"other"})
      .wrt("self", [](Bprop& g) { return g.dout * where(eq(g["self"], 0), 0, g.out / g["self"]); });

  flat_in(rules.define({"sgn", "angle"}, {TypeClass::RealTensor}), {"self"});

  // Only the part of dout that is tangent to the unit circle comes back.
  rules.define("sgn", {TypeClass::ComplexTensor}).wrt("self", [](Bprop& g) {
    const Expr radius = g["self"].call("abs");
    return where(eq(radius, 0), 0, (g.dout - square(g.out) * conj(g.dout)) / (2 * radius));
  });

  rules.define("angle", {TypeClass::ComplexTensor}).wrt("self", [](Bprop& g) {
    const Expr z = g["self"];
    return where(eq(z, 0), 0, g.dout * kI / conj(z));
  });
}

void define_complex(Registry& rules) {
  rules.define({"_conj", "conj_physical", "_conj_physical"}).wrt("self", [](Bprop& g) {
    return conj(g.dout);
  });
  rules.define("real").wrt("self", pass_through);
  rules.define("imag").wrt("self", [](Bprop& g) { return g.dout * kI; });

  // view_as_complex would need dout's pairs to be adjacent and aligned.
  rules.define({"view_as_real", "view_as_real_copy"}).wrt("self", [](Bprop& g) {
    return call("complex",
                {g.dout.call("select.int", {-1, 0}), g.dout.call("select.int", {-1, 1})});
  });
  rules.define({"view_as_complex", "view_as_complex_copy"}).wrt("self", [](Bprop& g) {
    return complex_parts(g.dout);
  });

  rules.define("complex")
      .wrt("real", [](Bprop& g) { return real_part(g.dout); })
      .wrt("imag", [](Bprop& g) { return imaginary_part(g.dout); });

  // out = abs exp(i angle)
  rules.define("polar")
      .wrt("abs", [](Bprop& g) { return g.dout * conj(g.out.call("sgn")); })
      .wrt("angle", [](Bprop& g) { return g.dout * conj(g.out * kI); });
}

}  // namespace

void define_arithmetic(Registry& rules) {
  define_additions(rules);
  define_products_and_quotients(rules);
  define_powers(rules);
  define_clamps(rules);
  define_choices(rules);
  define_rounding(rules);
  define_signs(rules);
  define_complex(rules);
}

}  // namespace anf::rules
