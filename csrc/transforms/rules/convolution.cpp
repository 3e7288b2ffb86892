// Convolutions of every kind, and the unfolding of patches.
#include "transforms/rules/backward.h"
#include "transforms/rules/rules.h"

namespace anf::rules {
namespace {

std::vector<Expr> convolution_rule(Bprop& g) {
  const Operand bias_sizes = g["bias"].is_none() ? Operand(None{}) : g["bias"].sizes();
  return leading(call_like(g, "convolution_backward",
                           {{"grad_output", g.dout},
                            {"bias_sizes", bias_sizes},
                            {"output_mask", output_mask(g, {"input", "weight", "bias"})}}),
                 3);
}

// `convolution` hides its choice of cuDNN from autograd, so this is for direct calls.
std::vector<Expr> cudnn_rule(Bprop& g) {
  const bool is_transposed = g.has("output_padding");
  const Operand unpadded = List(g["padding"].length(), 0);
  return leading(
      call_like(g, "convolution_backward",
                {{"grad_output", g.dout},
                 {"input", g["self"]},
                 {"bias_sizes", None{}},
                 {"transposed", is_transposed},
                 {"output_padding", is_transposed ? g["output_padding"] : unpadded},
                 {"output_mask", std::vector{g.needs("self"), g.needs("weight"), false}}}),
      2);
}

// The kernel is the transpose of a map that is bilinear in input and weight, so its own transpose
// is that map's differential.
Expr differential(Bprop& g) {
  const Expr dy = g["grad_output"];
  const auto convolve = [&](const Expr& input, const Expr& weight) {
    return call_like(g, "convolution", {{"input", input}, {"weight", weight}, {"bias", None{}}});
  };
  List channels(dy.rank() - 1, 1);
  channels[0] = dy.size(1);
  return accumulate(accumulate(convolve(g.dout[0], g["weight"]), convolve(g["input"], g.dout[1])),
                    expand(reshape(g.dout[2], channels), dy.sizes()));
}

}  // namespace

void define_convolution(Registry& rules) {
  rules.define("convolution").wrt_all({"input", "weight", "bias"}, convolution_rule);
  rules.define({"cudnn_convolution", "cudnn_convolution_transpose"})
      .wrt_all({"self", "weight"}, cudnn_rule);
  rules.define("convolution_backward")
      .wrt("grad_output", differential)
      .wrt("input",
           [](Bprop& g) {
             const std::vector mask = {true, false, false};
             return call_like(g, g.primitive.name,
                              {{"weight", g.dout[1]}, {"output_mask", mask}})[0];
           })
      .wrt("weight", [](Bprop& g) {
        const std::vector mask = {false, true, false};
        return call_like(g, g.primitive.name, {{"input", g.dout[0]}, {"output_mask", mask}})[1];
      });

  rules.define("im2col").wrt("self", [](Bprop& g) {
    const List image = {g["self"].size(-2), g["self"].size(-1)};
    return call_like(g, "col2im", {{"self", g.dout}, {"output_size", image}});
  });
  rules.define("col2im").wrt("self",
                             [](Bprop& g) { return call_like(g, "im2col", {{"self", g.dout}}); });
}

}  // namespace anf::rules
