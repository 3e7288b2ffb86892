// Pooling, padding and upsampling. Each is linear once its maxima are chosen, so the operator and
// its kernel are each other's rules.
#include "transforms/rules/backward.h"
#include "transforms/rules/rules.h"
#include "transforms/rules/sampling.h"

namespace anf::rules {
namespace {

std::vector<Expr> spatial_sizes(const Expr& x, int64_t dims) {
  const std::vector<Expr> sizes = x.sizes();
  return {sizes.end() - dims, sizes.end()};
}

void define_linear(Registry& rules, const std::string& name, int64_t dims) {
  rules.define(name).wrt("self", [](Bprop& g) {
    return call_like(g, g.primitive.name + "_backward",
                     {{"grad_output", g.dout}, {"input_size", g["self"].sizes()}});
  });
  rules.define(name + "_backward")
      .wrt("grad_output",
           [name, dims](Bprop& g) {
             const auto sizes = spatial_sizes(g["grad_output"], dims);
             return call_like(g, name, {{"self", g.dout}, {"output_size", sizes}});
           })
      .wrt("self", flat_in_self);
}

// The elements of dout at the indices, which count through the last `dims` dimensions.
Expr picked(Bprop& g, int64_t dims) {
  const Expr indices = g["indices"];
  const auto flat = [&](const Expr& x, const Expr& like) {
    const std::vector<Expr> all = like.sizes();
    std::vector<Expr> sizes(all.begin(), all.end() - dims + 1);
    for (const Expr& size : spatial_sizes(like, dims - 1)) sizes.back() = sizes.back() * size;
    return reshape(x, sizes);
  };
  return reshape(flat(g.dout, g.out).call("gather", {-1, flat(indices, indices)}), indices.sizes());
}

void define_maximum(Registry& rules, const std::string& name, int64_t dims) {
  rules.define(name).constant_in({"random_samples"}).wrt("self", [](Bprop& g) {
    return call_like(g, g.primitive.name + "_backward",
                     {{"grad_output", g.dout[0]}, {"indices", g.out[1]}});
  });
  rules.define(name + "_backward")
      .wrt("grad_output", [dims](Bprop& g) { return picked(g, dims); })
      .wrt("self", flat_in_self);
}

void define_shuffles(Registry& rules) {
  rules.define("pixel_shuffle").wrt("self", [](Bprop& g) {
    return g.dout.call("pixel_unshuffle", {g["upscale_factor"]});
  });
  rules.define("pixel_unshuffle").wrt("self", [](Bprop& g) {
    return g.dout.call("pixel_shuffle", {g["downscale_factor"]});
  });
  rules.define("channel_shuffle").wrt("self", [](Bprop& g) {
    return g.dout.call("channel_shuffle", {call("num.floordiv", {g.out.size(1), g["groups"]})});
  });
}

}  // namespace

void define_pooling(Registry& rules) {
  for (int64_t dims : {1, 2, 3}) {
    const std::string suffix = std::to_string(dims) + "d";
    for (const char* name :
         {"reflection_pad", "replication_pad", "upsample_nearest", "_upsample_nearest_exact"}) {
      define_linear(rules, name + suffix, dims);
    }
    if (dims == 1) continue;  // PyTorch pools one dimension as two.
    define_linear(rules, "avg_pool" + suffix, dims);
    define_linear(rules, "_adaptive_avg_pool" + suffix, dims);
    define_maximum(rules, "max_pool" + suffix + "_with_indices", dims);
    define_maximum(rules, "adaptive_max_pool" + suffix, dims);
    define_maximum(rules, "fractional_max_pool" + suffix, dims);
    rules.define("max_unpool" + suffix).wrt("self", [dims](Bprop& g) { return picked(g, dims); });
  }
  define_linear(rules, "upsample_linear1d", 1);
  for (const char* name : {"upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa",
                           "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"}) {
    define_linear(rules, name, 2);
  }
  define_linear(rules, "upsample_trilinear3d", 3);
  define_shuffles(rules);
  define_sampling(rules);
}

}  // namespace anf::rules
