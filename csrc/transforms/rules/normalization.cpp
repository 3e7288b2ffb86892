// Layer, group, batch, RMS and weight normalisation.
//
// The first three are y = weight * z + bias, with z = (x - mean) * rstd over some dimensions. Their
// kernels take the mean and rstd that the forward pass saved. Those count as constants, and the
// kernels' rules make them functions of x again, so that every higher order is right.
#include <numeric>

#include "transforms/rules/backward.h"
#include "transforms/rules/rules.h"

namespace anf::rules {
namespace {

using Dims = std::vector<int64_t>;

const Rule::Names kInputs = {"input", "weight", "bias"};
const Rule::Names kKernelInputs = {"grad_out", "input", "weight"};

Dims range(int64_t first, int64_t end) {
  Dims dims(end - first);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

Dims all_but(int64_t dim, int64_t rank) {
  Dims dims = range(0, rank);
  std::erase(dims, dim);
  return dims;
}

// The map from x to z, at one x.
struct Standardized {
  Expr z;
  Expr rstd;
  Dims dims;  // Of the statistics. None, if they are running ones and don't depend on x.

  Expr mean(const Expr& x) const { return x.call("mean.dim", {dims, true}); }

  // The Jacobian, which is symmetric, times v.
  Expr jacobian(const Expr& v) const {
    return rstd * (dims.empty() ? v : v - mean(v) - z * mean(v * z));
  }

  // The gradient in x of <u, jacobian(v)>.
  Expr hessian(const Expr& u, const Expr& v) const {
    const Expr ju = jacobian(u);
    return -rstd * (z * mean(ju * v) + ju * mean(v * z) + jacobian(v) * mean(u * z));
  }
};

// Not every kernel is told eps, but 1 / rstd^2 - variance is the constant that it stands for.
Standardized standardize(const Expr& x, const Dims& dims, const Expr& saved_rstd) {
  const Expr centered = x - x.call("mean.dim", {dims, true});
  const Expr variance = (centered * centered).call("mean.dim", {dims, true});
  const Expr saved = reshape(widened(saved_rstd.call("detach")), variance.sizes());
  const Expr change = variance - variance.call("detach");
  const Expr rstd = saved * (1 + change * saved * saved).call("rsqrt");
  return {centered * rstd, rstd, dims};
}

// The rule of a kernel that gives (jacobian(dy * weight), sum(dy * z), sum(dy)). The weight and
// bias broadcast against z once they have `parameter_sizes`.
std::vector<Expr> kernel_rule(Bprop& g, const Standardized& at, const Operand& parameter_sizes) {
  const auto as_input = [&](const Expr& x) { return reshape(widened(x), at.z.sizes()); };
  const auto as_parameter = [&](const Expr& x) { return reshape(widened(x), parameter_sizes); };
  const bool has_weight = !g["weight"].is_none();
  const Expr weight = has_weight ? as_parameter(g["weight"]) : g.constant(1);
  const Expr dy = as_input(g["grad_out"]);

  // The kernel is a transposed differential, so its douts are changes in x, weight and bias.
  const Expr dx = as_input(g.dout[0]);
  const Expr dweight = as_parameter(g.dout[1]);
  const Expr dbias = expand(as_parameter(g.dout[2]), dy.sizes());
  const Expr dz = at.jacobian(dx);

  const Expr curvature = at.dims.empty() ? g.absent() : at.hessian(dy * weight, dx);
  const std::vector<Expr> sizes = g["input"].sizes();
  return {reshape(accumulate(accumulate(dz * weight, dweight * at.z), dbias), sizes),
          reshape(accumulate(curvature, at.jacobian(dy * dweight)), sizes),
          has_weight ? reshape(sum_to(dy * dz, weight), g["weight"].sizes()) : g.absent()};
}

void define_layer_norm(Registry& rules) {
  rules.define("native_layer_norm").only_results({0}).wrt_all(kInputs, [](Bprop& g) {
    return leading(call_like(g, "native_layer_norm_backward",
                             {{"grad_out", g.dout[0]},
                              {"mean", g.out[1]},
                              {"rstd", g.out[2]},
                              {"output_mask", output_mask(g, kInputs)}}),
                   3);
  });
  rules.define("native_layer_norm_backward")
      .constant_in({"mean", "rstd", "bias"})
      .wrt_all(kKernelInputs, [](Bprop& g) {
        const Expr x = widened(g["input"]);
        const Expr shape = g["normalized_shape"];
        const Dims dims = range(x.rank() - static_cast<int64_t>(shape.length()), x.rank());
        return kernel_rule(g, standardize(x, dims, g["rstd"]), shape);
      });
}

// The input as (batch, group, channel, position).
Expr grouped(Bprop& g) {
  const Expr channels = call("num.floordiv", {g["C"], g["group"]});
  return reshape(widened(g["input"]), List{g["N"], g["group"], channels, g["HxW"]});
}

// The group norm kernel reads its two tensors as dense in one memory format, without checking.
Expr dense_like(const Expr& x, const Expr& like) {
  constexpr int64_t kContiguous = 0;
  constexpr int64_t kChannelsLast = 2;
  const TensorType& type = like.tensor();
  const bool channels_last = type.device.is_cpu() && type.rank() == 4 && type.strides &&
                             !type.is_contiguous() && (*type.strides)[1] == 1;
  return x.call("contiguous", {channels_last ? kChannelsLast : kContiguous});
}

// Alone among the norms, this one has differentiable statistics in PyTorch.
std::vector<Expr> group_norm_rule(Bprop& g) {
  const Expr input = g["input"];
  std::vector<Expr> gradients = leading(call_like(g, "native_group_norm_backward",
                                                  {{"grad_out", dense_like(g.dout[0], input)},
                                                   {"input", dense_like(input, input)},
                                                   {"mean", g.out[1]},
                                                   {"rstd", g.out[2]},
                                                   {"output_mask", output_mask(g, kInputs)}}),
                                        3);
  if (!g.needs("input")) return gradients;
  const Expr x = grouped(g);
  const Standardized at = standardize(x, {2, 3}, g.out[2]);
  const Expr dmean = expand(reshape(widened(g.dout[1]), at.rstd.sizes()), x.sizes());
  const Expr drstd = reshape(widened(g.dout[2]), at.rstd.sizes());
  const Expr dx = accumulate(dmean, -(drstd * at.rstd * at.rstd) * at.z) / (x.size(2) * x.size(3));
  gradients[0] = accumulate(gradients[0], cast(reshape(dx, input.sizes()), input.dtype()));
  return gradients;
}

void define_group_norm(Registry& rules) {
  rules.define("native_group_norm").wrt_all(kInputs, group_norm_rule);
  rules.define("native_group_norm_backward")
      .constant_in({"mean", "rstd"})
      .wrt_all(kKernelInputs, [](Bprop& g) {
        const Expr x = grouped(g);
        return kernel_rule(g, standardize(x, {2, 3}, g["rstd"]), List{x.size(1), x.size(2), 1});
      });
  rules.define("contiguous").wrt("self", [](Bprop& g) { return g.dout; });
}

std::vector<Expr> batch_norm_rule(Bprop& g, bool training) {
  // Training doesn't read the running statistics, which the next step overwrites.
  const auto running = [&](const char* name) { return training ? g.constant(None{}) : g[name]; };
  return leading(
      call("native_batch_norm_backward",
           {g.dout[0], g["input"], g["weight"], running("running_mean"), running("running_var"),
            g.out[1], g.out[2], training, g["eps"], output_mask(g, kInputs)}),
      3);
}

std::vector<Expr> batch_norm_kernel_rule(Bprop& g) {
  const Expr x = widened(g["input"]);
  List channels(x.rank() - 1, 1);
  channels[0] = x.size(1);
  if (g["train"].boolean()) {
    return kernel_rule(g, standardize(x, all_but(1, x.rank()), g["save_invstd"]), channels);
  }
  const auto running = [&](const char* name) {
    return reshape(widened(g[name].call("detach")), channels);
  };
  const Expr rstd = (running("running_var") + g["eps"]).call("rsqrt");
  return kernel_rule(g, {(x - running("running_mean")) * rstd, rstd, {}}, channels);
}

void define_batch_norm(Registry& rules) {
  const auto define = [&](std::initializer_list<std::string_view> names, auto is_training) {
    rules.define(names)
        .only_results({0})
        .constant_in({"running_mean", "running_var"})
        .wrt_all(kInputs, [=](Bprop& g) { return batch_norm_rule(g, is_training(g)); });
  };
  define({"native_batch_norm", "_native_batch_norm_legit_functional",
          "_native_batch_norm_legit.no_stats"},
         [](Bprop& g) { return g["training"].boolean(); });
  define({"_batch_norm_with_update_functional"}, [](Bprop&) { return true; });
  define({"_native_batch_norm_legit_no_training", "_batch_norm_no_update"},
         [](Bprop&) { return false; });
  rules.define("native_batch_norm_backward")
      .constant_in({"running_mean", "running_var", "save_mean", "save_invstd"})
      .wrt_all(kKernelInputs, batch_norm_kernel_rule);
}

// (out, rstd) = (weight * x * rstd, 1 / sqrt(mean(x^2) + eps)). Both have derivatives.
std::vector<Expr> rms_norm_rule(Bprop& g) {
  const Expr x = widened(g["input"]);
  const Dims dims =
      range(x.rank() - static_cast<int64_t>(g["normalized_shape"].length()), x.rank());
  const Expr rstd = g.out[1];
  const Expr z = x * rstd;
  const Expr dy = widened(g.dout[0]);
  const Expr dz = g["weight"].is_none() ? dy : dy * g["weight"];
  Expr count = g.constant(1);
  for (int64_t dim : dims) count = count * x.size(dim);
  const Expr along = accumulate(sum(dz * z, dims, true), g.dout[1] * rstd) / count;
  return {rstd * accumulate(dz, -z * along), dy * z};
}

// out = g v / |v|. The norm is computed again, since the saved one has no derivative.
std::vector<Expr> weight_norm_rule(Bprop& g) {
  const Expr v = widened(g["v"]);
  const Dims dims = all_but(v.wrap(g["dim"].integer()), v.rank());
  const Expr scale = sum(v * v, dims, true).call("rsqrt");
  const Expr along = sum(g.dout[0] * v, dims, true) * scale;
  const Expr gain = reshape(g["g"], scale.sizes()) * scale;
  return {gain * (g.dout[0] - v * (along * scale)), reshape(along, g["g"].sizes())};
}

}  // namespace

Expr standardized(const Expr& x, const std::vector<int64_t>& dims, const Expr& saved_rstd) {
  return standardize(widened(x), dims, saved_rstd).z;
}

void define_normalization(Registry& rules) {
  define_layer_norm(rules);
  define_group_norm(rules);
  define_batch_norm(rules);
  rules.define("_fused_rms_norm").wrt_all({"input", "weight"}, rms_norm_rule);
  rules.define("_weight_norm_interface").only_results({0}).wrt_all({"v", "g"}, weight_norm_rule);
}

}  // namespace anf::rules
