// Loss functions, and the kernels of their first derivatives.
#include "transforms/rules/backward.h"
#include "transforms/rules/rules.h"

namespace anf::rules {
namespace {

// The weight of one element in the loss, applied to x.
Expr per_element(Bprop& g, const Expr& x) {
  constexpr int64_t kMean = 1;
  const Expr weighted = g.has("weight") && !g["weight"].is_none() ? x * g["weight"] : x;
  return g["reduction"].integer() == kMean ? weighted / g["self"].numel() : weighted;
}

// Gives x times the loss's second derivative.
using DistanceCurvature = Expr (*)(Bprop&, const Expr& x);

// A loss that is an even function of self - target.
void define_distance(Registry& rules, const std::string& name, DistanceCurvature curvature) {
  rules.define(name).wrt("self", backward_kernel).wrt("target", [](Bprop& g) {
    return call_like(g, g.primitive.name + "_backward",
                     {{"grad_output", g.dout}, {"self", g["target"]}, {"target", g["self"]}});
  });
  rules.define(name + "_backward")
      .wrt("grad_output", same_kernel)
      .wrt_all({"self", "target"}, [curvature](Bprop& g) {
        const Expr dself = curvature(g, per_element(g, g.dout * g["grad_output"]));
        return std::vector{dself, -dself};
      });
}

Expr within(Bprop& g, const Expr& radius) { return (g["self"] - g["target"]).call("abs") < radius; }

void define_likelihood(Registry& rules, const std::string& name) {
  rules.define(name + "_forward").only_results({0}).wrt("self", [name](Bprop& g) {
    return call_like(g, name + "_backward",
                     {{"grad_output", g.dout[0]}, {"total_weight", g.out[1]}});
  });
  rules.define(name + "_backward")
      .constant_in({"total_weight"})
      .wrt("grad_output",
           [name](Bprop& g) { return call_like(g, name + "_forward", {{"self", g.dout}})[0]; })
      .wrt("self", flat_in_self);
}

Expr log_sigmoid(const Expr& x) { return x.call("log_sigmoid_forward")[0]; }

void define_binary_cross_entropy(Registry& rules) {
  // What keeps ATen's derivatives finite at probabilities of 0 and 1.
  static constexpr double kEpsilon = 1e-12;

  rules.define("binary_cross_entropy").wrt("self", backward_kernel).wrt("target", [](Bprop& g) {
    const Expr p = g["self"];
    return per_element(g, g.dout) * ((-p).call("log1p") - p.call("log"));
  });

  // out = grad_output (p - target) / (p (1 - p))
  rules.define("binary_cross_entropy_backward")
      .wrt("grad_output", same_kernel)
      .wrt("self",
           [](Bprop& g) {
             const Expr p = g["self"];
             const Expr variance = (p + kEpsilon) * (1 - p + kEpsilon);
             return per_element(g, g.dout * g["grad_output"]) *
                    (p * p + g["target"] * (1 - 2 * p)) / (variance * variance);
           })
      .wrt("target", [](Bprop& g) {
        const Expr variance = (g["self"] * (1 - g["self"])).call("clamp_min", {kEpsilon});
        return -per_element(g, g.dout * g["grad_output"]) / variance;
      });

  rules.define("binary_cross_entropy_with_logits")
      .wrt("self",
           [](Bprop& g) {
             const Expr p = g["self"].call("sigmoid");
             const Expr target = g["target"];
             if (g["pos_weight"].is_none()) return per_element(g, g.dout) * (p - target);
             const Expr positive = g["pos_weight"] * target;
             return per_element(g, g.dout) * ((positive + 1 - target) * p - positive);
           })
      .wrt("target", [](Bprop& g) {
        const Expr x = g["self"];
        if (g["pos_weight"].is_none()) return -per_element(g, g.dout) * x;
        return per_element(g, g.dout) * (log_sigmoid(-x) - g["pos_weight"] * log_sigmoid(x));
      });
}

// With s = sigmoid(-target self), each element is -log(1 - s), and its slope is -target s. The
// target holds labels, and eager gives it no gradient.
void define_soft_margin(Registry& rules) {
  rules.define("soft_margin_loss").wrt("self", backward_kernel);
  rules.define("soft_margin_loss_backward")
      .wrt("grad_output", same_kernel)
      .wrt("self", [](Bprop& g) {
        const Expr target = g["target"];
        const Expr s = (-target * g["self"]).call("sigmoid");
        return per_element(g, g.dout * g["grad_output"]) * (target * target * s * (1 - s));
      });
}

// As in PyTorch, the kernel has no derivative in log_probs.
void define_ctc(Registry& rules, const std::string& overload) {
  const std::string kernel = "_ctc_loss_backward" + overload;
  rules.define("_ctc_loss" + overload).only_results({0}).wrt("log_probs", [kernel](Bprop& g) {
    return call_like(
        g, kernel,
        {{"grad", g.dout[0]}, {"neg_log_likelihood", g.out[0]}, {"log_alpha", g.out[1]}});
  });
  rules.define(kernel).wrt("grad", [kernel](Bprop& g) {
    const Expr ones = full(g["grad"].sizes(), 1, g["grad"]);
    return sum(g.dout * call_like(g, kernel, {{"grad", ones}}), {0, 2});
  });
}

}  // namespace

void define_losses(Registry& rules) {
  define_distance(rules, "mse_loss", [](Bprop&, const Expr& x) { return x * 2; });
  define_distance(rules, "huber_loss",
                  [](Bprop& g, const Expr& x) { return where(within(g, g["delta"]), x, 0); });
  define_distance(rules, "smooth_l1_loss", [](Bprop& g, const Expr& x) {
    return where(within(g, g["beta"]), x / nonzero_or_one(g["beta"]), 0);
  });
  define_likelihood(rules, "nll_loss");
  define_likelihood(rules, "nll_loss2d");
  define_binary_cross_entropy(rules);
  define_soft_margin(rules);
  define_ctc(rules, "");
  define_ctc(rules, ".Tensor");
}

}  // namespace anf::rules
