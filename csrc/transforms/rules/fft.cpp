// Fourier transforms. The adjoint of each is the transform in the other direction, scaled alike.
#include "transforms/rules/rules.h"

namespace anf::rules {
namespace {

// The dimension that a real transform halves.
int64_t halved_dim(Bprop& g) { return g.out.wrap(g["dim"].integers().back()); }

// A half spectrum is a slice of the whole one.
Expr real_to_complex_rule(Bprop& g) {
  const int64_t dim = halved_dim(g);
  const Expr whole =
      g["onesided"].boolean()
          ? call("slice_backward", {g.dout, g["self"].sizes(), dim, 0, g.out.size(dim), 1})
          : g.dout;
  return call("_fft_c2c", {whole, g["dim"], g["normalization"], false});
}

// A frequency whose mirror image was left out counts twice.
Expr complex_to_real_rule(Bprop& g) {
  const int64_t dim = halved_dim(g);
  const Expr half = call("_fft_r2c", {g.dout, g["dim"], g["normalization"], true});
  const Expr end = g.out.size(dim) - call("num.floordiv", {g.out.size(dim), 2});
  const Expr mirrored = half.call("slice.Tensor", {dim, 1, end});
  return half.call("slice_scatter", {mirrored * 2, dim, 1, end});
}

}  // namespace

void define_fft(Registry& rules) {
  rules.define("_fft_c2c").wrt("self", [](Bprop& g) {
    return call("_fft_c2c", {g.dout, g["dim"], g["normalization"], !g["forward"].boolean()});
  });
  rules.define("_fft_r2c").wrt("self", real_to_complex_rule);
  rules.define("_fft_c2r").wrt("self", complex_to_real_rule);
}

}  // namespace anf::rules
