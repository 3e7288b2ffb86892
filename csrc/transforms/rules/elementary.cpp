// Exponentials, logarithms, and the trigonometric and hyperbolic functions.
#include <numbers>

#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

using std::numbers::ln10;
using std::numbers::ln2;
using std::numbers::pi;

// The derivative of a holomorphic y = f(x).
using Slope = Expr (*)(const Expr& x, const Expr& y);

void times(Registry& rules, std::string_view name, Slope slope) {
  rules.define(name).wrt("self",
                         [slope](Bprop& g) { return g.dout * conj(slope(g["self"], g.out)); });
}

// For a derivative that is given by its reciprocal.
void over(Registry& rules, std::string_view name, Slope run) {
  rules.define(name).wrt("self", [run](Bprop& g) { return g.dout / conj(run(g["self"], g.out)); });
}

Expr rsqrt(const Expr& x) { return x.call("rsqrt"); }

void define_exponentials(Registry& rules) {
  times(rules, "exp", [](auto&, auto& y) { return y; });
  times(rules, "exp2", [](auto&, auto& y) { return y * ln2; });
  times(rules, "expm1", [](auto&, auto& y) { return y + 1; });
  over(rules, "log", [](auto& x, auto&) { return x; });
  over(rules, "log2", [](auto& x, auto&) { return x * ln2; });
  over(rules, "log10", [](auto& x, auto&) { return x * ln10; });
  over(rules, "log1p", [](auto& x, auto&) { return x + 1; });

  for (const auto& [name, exp] : {std::pair{"logaddexp", "exp"}, {"logaddexp2", "exp2"}}) {
    const auto share = [exp](Bprop& g, const Expr& own, const Expr& rival) {
      return g.dout / conj(1 + (rival - own).call(exp));
    };
    rules.define(name)
        .wrt("self", [share](Bprop& g) { return share(g, g["self"], g["other"]); })
        .wrt("other", [share](Bprop& g) { return share(g, g["other"], g["self"]); });
  }
}

// 1 / (self² + other²), or 0 at the origin.
Expr inverse_square_radius(Bprop& g) {
  const Expr total = square(promoted(g["self"], g.out)) + square(promoted(g["other"], g.out));
  return where(eq(total, 0), 0, 1 / total);
}

void define_trigonometric(Registry& rules) {
  times(rules, "sin", [](auto& x, auto&) { return x.call("cos"); });
  times(rules, "cos", [](auto& x, auto&) { return -x.call("sin"); });
  times(rules, "tan", [](auto&, auto& y) { return 1 + square(y); });
  times(rules, "asin", [](auto& x, auto&) { return rsqrt(1 - square(x)); });
  times(rules, "acos", [](auto& x, auto&) { return -rsqrt(1 - square(x)); });
  over(rules, "atan", [](auto& x, auto&) { return 1 + square(x); });

  rules.define("atan2")
      .wrt("self", [](Bprop& g) { return g.dout * g["other"] * inverse_square_radius(g); })
      .wrt("other", [](Bprop& g) { return -g.dout * g["self"] * inverse_square_radius(g); });

  rules.define("hypot")
      .wrt("self", [](Bprop& g) { return g.dout * g["self"] / g.out; })
      .wrt("other", [](Bprop& g) { return g.dout * g["other"] / g.out; });

  rules.define("sinc").wrt("self", [](Bprop& g) {
    const Expr angle = pi * g["self"];
    const Expr run = angle * g["self"];
    const Expr rise = angle * angle.call("cos") - angle.call("sin");
    return where(eq(run, 0), 0, g.dout * conj(rise / run));
  });

  rules.define("deg2rad").wrt("self", [](Bprop& g) { return g.dout * (pi / 180); });
  rules.define("rad2deg").wrt("self", [](Bprop& g) { return g.dout * (180 / pi); });
}

void define_hyperbolic(Registry& rules) {
  times(rules, "sinh", [](auto& x, auto&) { return x.call("cosh"); });
  times(rules, "cosh", [](auto& x, auto&) { return x.call("sinh"); });
  times(rules, "asinh", [](auto& x, auto&) { return rsqrt(square(x) + 1); });
  over(rules, "atanh", [](auto& x, auto&) { return 1 - square(x); });
  // One root of the product would take the wrong branch in the left half-plane.
  times(rules, "acosh", [](auto& x, auto&) {
    return x.is_complex() ? rsqrt(x + 1) * rsqrt(x - 1) : rsqrt(square(x) - 1);
  });
}

// A function whose slope is a polynomial in its result y, with ATen's kernel for dout slope(y).
struct Saturating {
  const char* name;
  const char* kernel;
  Expr (*slope)(const Expr& y);
  Expr (*slope_derivative)(const Expr& y);

  // Plain arithmetic fuses, but in 16 bits it would round at every step.
  Expr gradient(const Expr& dout, const Expr& y) const {
    return c10::isReducedFloatingType(y.dtype()) ? dout.call(kernel, {y}) : dout * conj(slope(y));
  }
};

void define_saturating(Registry& rules, const Saturating& f) {
  rules.define(f.name).wrt("self", [f](Bprop& g) { return f.gradient(g.dout, g.out); });
  rules.define(f.kernel)
      .wrt("grad_output", [f](Bprop& g) { return f.gradient(g.dout, conj(g["output"])); })
      .wrt("output", [f](Bprop& g) {
        return conj(g.dout) * g["grad_output"] * conj(f.slope_derivative(g["output"]));
      });
}

}  // namespace

void define_elementary(Registry& rules) {
  define_exponentials(rules);
  define_trigonometric(rules);
  define_hyperbolic(rules);
  define_saturating(rules, {"tanh", "tanh_backward", [](auto& y) { return 1 - square(y); },
                            [](auto& y) { return -2 * y; }});
  define_saturating(rules, {"sigmoid", "sigmoid_backward", [](auto& y) { return (1 - y) * y; },
                            [](auto& y) { return 1 - 2 * y; }});
}

}  // namespace anf::rules
