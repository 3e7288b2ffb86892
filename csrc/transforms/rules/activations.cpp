// Activations, softmax and dropout. Each calls ATen's kernel for its first derivative, and that
// kernel's rule is written in element-wise operators.
#include <numbers>

#include "transforms/rules/backward.h"
#include "transforms/rules/rules.h"

namespace anf::rules {
namespace {

using Curvature = Expr (*)(Bprop&, const Expr& x);

// An activation f whose kernel is grad_output * f'(self). `curvature` gives f''.
void define_smooth(Registry& rules, const std::string& name, Curvature curvature) {
  rules.define(name).wrt("self", backward_kernel);
  rules.define(name + "_backward")
      .wrt("grad_output", same_kernel)
      .wrt("self", [curvature](Bprop& g) {
        return g.dout * g["grad_output"] * curvature(g, widened(g["self"]));
      });
}

Expr sigmoid_slope(const Expr& x) {
  const Expr s = x.call("sigmoid");
  return s * (1 - s);
}

Expr gelu_curvature(Bprop& g, const Expr& x) {
  constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Expr square = x * x;
  if (g["approximate"].text() == "none") {
    return (square * -0.5).call("exp") * (2 - square) * (kRootTwoOverPi / 2);
  }
  // gelu(x) = x (1 + tanh(u)) / 2, for a cubic u.
  constexpr double kCubic = 0.044715 * kRootTwoOverPi;
  const Expr t = (x * (kRootTwoOverPi + kCubic * square)).call("tanh");
  const Expr du = kRootTwoOverPi + 3 * kCubic * square;
  return (1 - t * t) * (du + 3 * kCubic * square - x * t * du * du);
}

Expr silu_curvature(Bprop&, const Expr& x) {
  return sigmoid_slope(x) * (2 + x * (1 - 2 * x.call("sigmoid")));
}

Expr mish_curvature(Bprop&, const Expr& x) {
  const Expr s = x.call("sigmoid");
  const Expr t = x.call("softplus", {1, 40}).call("tanh");
  return (1 - t * t) * s * (2 + x * (1 - s - 2 * t * s));
}

Expr softplus_curvature(Bprop& g, const Expr& x) {
  const Expr scaled = x * g["beta"];
  return where(scaled < g["threshold"], sigmoid_slope(scaled) * g["beta"], 0);
}

Expr hardswish_curvature(Bprop&, const Expr& x) { return cast(x.call("abs") < 3, x.dtype()) / 3; }

void define_piecewise_linear(Registry& rules) {
  rules.define("relu").wrt("self",
                           [](Bprop& g) { return call("threshold_backward", {g.dout, g.out, 0}); });
  rules.define({"threshold", "hardtanh", "hardsigmoid", "hardshrink", "softshrink"})
      .wrt("self", backward_kernel);
  rules.define("leaky_relu").wrt("self", [](Bprop& g) {
    return call("leaky_relu_backward", {g.dout, g["self"], g["negative_slope"], false});
  });
  rules
      .define({"threshold_backward", "hardtanh_backward", "hardsigmoid_backward",
               "hardshrink_backward", "softshrink_backward", "leaky_relu_backward"})
      .wrt("grad_output", same_kernel)
      .wrt("grad_out", same_kernel)
      .wrt("self", flat_in_self);

  rules.define("_prelu_kernel")
      .wrt("self", [](Bprop& g) { return where(g["self"] > 0, g.dout, g.dout * g["weight"]); })
      .wrt("weight", [](Bprop& g) { return where(g["self"] > 0, 0, g.dout * g["self"]); });
  rules.define("rrelu_with_noise_functional")
      .only_results({0})
      .constant_in({"noise"})
      .wrt("self", [](Bprop& g) {
        if (g["training"].boolean()) return g.dout[0] * g.out[1];
        const Expr slope = (g["lower"] + g["upper"]) / 2;
        return call("leaky_relu_backward", {g.dout[0], g["self"], slope, false});
      });
}

void define_exponential_units(Registry& rules) {
  rules.define("elu").wrt("self", [](Bprop& g) {
    return call("elu_backward",
                {g.dout, g["alpha"], g["scale"], g["input_scale"], false, g["self"]});
  });
  rules.define("celu").wrt("self", [](Bprop& g) {
    return call("elu_backward", {g.dout, g["alpha"], 1, 1 / g["alpha"], false, g["self"]});
  });
  rules.define("elu_backward").wrt("grad_output", same_kernel).wrt("self_or_result", [](Bprop& g) {
    const Expr slope = g["is_result"].boolean() ? g["grad_output"] : g.out;
    return where(g["self_or_result"] < 0, g.dout * slope * g["input_scale"], 0);
  });
}

void define_log_sigmoid(Registry& rules) {
  rules.define("log_sigmoid_forward").only_results({0}).wrt("self", [](Bprop& g) {
    return call("log_sigmoid_backward", {g.dout[0], g["self"], g.out[1]});
  });
  rules.define("log_sigmoid_backward")
      .constant_in({"buffer"})
      .wrt("grad_output", same_kernel)
      .wrt("self", [](Bprop& g) { return -g.dout * g["grad_output"] * sigmoid_slope(g["self"]); });
}

// glu(a, b) = a sigmoid(b), where a and b are the halves of its input.
std::vector<Expr> glu_backward_rule(Bprop& g) {
  const int64_t dim = g["dim"].integer();
  const Expr half = g["grad_output"].size(dim);
  const auto halves = [&](const Expr& x) {
    return std::pair{x.call("slice.Tensor", {dim, 0, half}), x.call("slice.Tensor", {dim, half})};
  };
  const auto [a, b] = halves(g["self"]);
  const auto [da, db] = halves(g.dout);
  const Expr s = b.call("sigmoid");
  const Expr slope = g["grad_output"] * sigmoid_slope(b);
  return {da * s + db * a * sigmoid_slope(b),
          call("cat", {List{db * slope, (da + db * a * (1 - 2 * s)) * slope}, dim})};
}

Expr row_sum(Bprop& g, const Expr& x) { return x.call("sum.dim_IntList", {List{g["dim"]}, true}); }

void define_softmax(Registry& rules) {
  rules.define({"_softmax", "_log_softmax"}).wrt("self", [](Bprop& g) {
    return call(g.primitive.name + "_backward_data", {g.dout, g.out, g["dim"], g["self"].dtype()});
  });
  rules.define("_safe_softmax").wrt("self", [](Bprop& g) {
    return call("_softmax_backward_data", {g.dout, g.out, g["dim"], g.out.dtype()});
  });

  // out = output (grad_output - sum(grad_output output))
  rules.define("_softmax_backward_data")
      .wrt("grad_output",
           [](Bprop& g) {
             const Expr y = g["output"];
             return call("_softmax_backward_data",
                         {cast(g.dout, y.dtype()), y, g["dim"], y.dtype()});
           })
      .wrt("output", [](Bprop& g) {
        const Expr y = g["output"];
        const Expr dy = g["grad_output"];
        return g.dout * (dy - row_sum(g, dy * y)) - dy * row_sum(g, g.dout * y);
      });

  // out = grad_output - exp(output) sum(grad_output)
  rules.define("_log_softmax_backward_data")
      .wrt("grad_output",
           [](Bprop& g) { return g.dout - row_sum(g, g.dout * g["output"].call("exp")); })
      .wrt("output", [](Bprop& g) {
        return -(g.dout * g["output"].call("exp")) * row_sum(g, g["grad_output"]);
      });
}

void define_dropout(Registry& rules) {
  rules.define("native_dropout").wrt("input", [](Bprop& g) {
    if (!g["train"].is_none() && !g["train"].boolean()) return g.dout[0];
    return call("native_dropout_backward", {g.dout[0], g.out[1], 1 / nonzero_or_one(1 - g["p"])});
  });
  rules.define("native_dropout_backward").wrt("grad_output", same_kernel);
}

}  // namespace

void define_activations(Registry& rules) {
  define_smooth(rules, "gelu", gelu_curvature);
  define_smooth(rules, "silu", silu_curvature);
  define_smooth(rules, "mish", mish_curvature);
  define_smooth(rules, "softplus", softplus_curvature);
  define_smooth(rules, "hardswish", hardswish_curvature);
  define_piecewise_linear(rules);
  define_exponential_units(rules);
  define_log_sigmoid(rules);
  rules.define("glu").wrt("self", backward_kernel);
  rules.define("glu_backward").wrt_all({"grad_output", "self"}, glu_backward_rule);
  define_softmax(rules);
  define_dropout(rules);
}

}  // namespace anf::rules
