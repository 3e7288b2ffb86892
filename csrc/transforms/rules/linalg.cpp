// Inverses, determinants, linear systems and functions of matrices.
#include <limits>

#include "transforms/rules/backward.h"
#include "transforms/rules/matrices.h"
#include "transforms/rules/rules.h"

namespace anf::rules {
namespace {

using namespace matrix;

Expr inverse(const Expr& a) { return a.call("linalg_inv_ex")[0]; }
Expr per_matrix(const Expr& number) { return as_column(as_column(number)); }

// det(a) a^-1. Nudging the zero pivots keeps its value right where `a` is singular.
Expr adjugate(const Expr& a, const Expr& det) {
  const bool is_single = c10::toRealValueType(a.dtype()) == DType::Float;
  const double nudge =
      is_single ? std::numeric_limits<float>::epsilon() : std::numeric_limits<double>::epsilon();
  const Expr factors = a.call("linalg_lu_factor_ex");
  const Expr pivots = where(eq(diagonal(factors[0]), 0), nudge, diagonal(factors[0]));
  const Expr unit = identity(a);
  const Expr lu = factors[0] * (1 - unit) + as_row(pivots) * unit;
  const Expr rows = call("arange", {a.size(-1), DType::Int, None{}, a.device()}) + 1;
  const Expr nudged_det = where(eq(factors[1], rows), pivots, -pivots).call("prod.dim_int", {-1});
  const Expr value =
      per_matrix(nudged_det) * call("linalg_lu_solve", {lu, factors[1], expand(unit, a.sizes())});
  return call("attach", {value, per_matrix(det) * inverse(a)});
}

void define_determinants(Registry& rules) {
  rules.define("_linalg_det").only_results({0}).wrt("A", [](Bprop& g) {
    return per_matrix(g.dout[0]) * adjoint(adjugate(g["A"], g.out[0]));
  });
  rules.define("_linalg_slogdet").only_results({0, 1}).wrt("A", [](Bprop& g) {
    const Expr a = g["A"];
    const Expr turn = a.is_complex() ? imaginary_term(g.dout[0] * conj(g.out[0])) : g.absent();
    return per_matrix(accumulate(cast(g.dout[1], a.dtype()), turn)) * adjoint(inverse(a));
  });
}

// The gradient of A in A X = B (or X A = B), from that of B.
Expr coefficient_gradient(const Expr& db, const Expr& x, bool left) {
  return -(left ? product(db, adjoint(x)) : product(adjoint(x), db));
}

// The part of a triangular matrix that a solver reads.
Expr read_part(Bprop& g, const Expr& a) {
  const int64_t skipped = g["unitriangular"].boolean();
  return g["upper"].boolean() ? upper(a, skipped) : lower(a, -skipped);
}

std::vector<Expr> solve_rule(Bprop& g) {
  const bool is_vector = g.out[0].rank() < g["A"].rank();
  const auto as_matrix = [&](const Expr& x) { return is_vector ? as_column(x) : x; };
  const bool left = g["left"].boolean();
  const Expr dx = as_matrix(g.dout[0]);
  // The saved factors give the value, but have no derivative of their own.
  const Expr db = call("attach", {call("linalg_lu_solve", {g.out[1], g.out[2], dx, left, true}),
                                  call("_linalg_solve_ex", {adjoint(g["A"]), dx, left})[0]});
  return {coefficient_gradient(db, as_matrix(g.out[0]), left),
          is_vector ? db.call("squeeze.dim", {-1}) : db};
}

std::vector<Expr> lu_solve_rule(Bprop& g) {
  const bool is_adjoint = g["adjoint"].boolean();
  const Expr db = call_like(g, "linalg_lu_solve", {{"B", g.dout}, {"adjoint", !is_adjoint}});
  const Expr da = coefficient_gradient(db, g.out, g["left"].boolean());
  const Expr plu = call("lu_unpack", {g["LU"], g["pivots"]});
  const Expr dlu = product(transpose(plu[0]), is_adjoint ? adjoint(da) : da);
  return {lower(product(dlu, adjoint(plu[2])), -1) + upper(product(adjoint(plu[1]), dlu)), db};
}

// The gradient of a Cholesky factor, from that of the matrix that it stands for.
Expr factor_gradient(Bprop& g, const Expr& factor, const Expr& da) {
  const Expr both = da + adjoint(da);
  return g["upper"].boolean() ? product(factor, both) : product(both, factor);
}

void define_solvers(Registry& rules) {
  rules.define("_linalg_solve_ex").only_results({0}).wrt_all({"A", "B"}, solve_rule);
  rules.define("linalg_lu_solve").wrt_all({"LU", "B"}, lu_solve_rule);
  rules.define("linalg_solve_triangular").wrt_all({"self", "B"}, [](Bprop& g) {
    const Expr db =
        call_like(g, "linalg_solve_triangular",
                  {{"self", adjoint(g["self"])}, {"B", g.dout}, {"upper", !g["upper"].boolean()}});
    return std::vector{read_part(g, coefficient_gradient(db, g.out, g["left"].boolean())), db};
  });
  rules.define("triangular_solve").wrt_all({"A", "self"}, [](Bprop& g) {
    const bool transposed = g["transpose"].boolean();
    const Expr db = call("triangular_solve",
                         {g.dout[0], conj(g["A"]), g["upper"], !transposed, g["unitriangular"]})[0];
    const Expr da = coefficient_gradient(db, g.out[0], true);
    return std::vector{accumulate(read_part(g, transposed ? transpose(da) : da), g.dout[1]), db};
  });
  rules.define("cholesky_solve").wrt_all({"input2", "self"}, [](Bprop& g) {
    const Expr db = call("cholesky_solve", {g.dout, g["input2"], g["upper"]});
    return std::vector{factor_gradient(g, g["input2"], coefficient_gradient(db, g.out, true)), db};
  });
}

// The gradient of a, for p = pinv(a).
Expr pseudoinverse_gradient(const Expr& a, const Expr& p, const Expr& dp) {
  const Expr ph = adjoint(p);
  const Expr tall = product(adjoint(dp), p, ph);
  const Expr wide = product(ph, p, adjoint(dp));
  return tall - product(a, p, tall) + wide - product(wide, p, a) - product(ph, dp, ph);
}

std::vector<Expr> least_squares_rule(Bprop& g) {
  const Expr a = g["self"];
  const bool is_vector = g.out[0].rank() < a.rank();
  const auto as_matrix = [&](const Expr& x) { return is_vector ? as_column(x) : x; };
  const Expr b = as_matrix(g["b"]);
  const Expr x = as_matrix(g.out[0]);
  const Expr dx = as_matrix(g.dout[0]);
  const Expr p = a.call("linalg_pinv.atol_rtol_tensor");
  // Without residuals the second result is empty.
  const bool has_residuals = !g.dout[1].is_zero() && ne(g.out[1].numel(), 0).boolean();
  const Expr misfit = has_residuals ? (product(a, x) - b) * as_row(g.dout[1] * 2) : g.absent();
  const Expr db = accumulate(product(adjoint(p), dx), -misfit);
  return {accumulate(pseudoinverse_gradient(a, p, product(dx, adjoint(b))),
                     product(misfit, adjoint(x))),
          is_vector ? db.call("squeeze.dim", {-1}) : db};
}

void define_inverses(Registry& rules) {
  rules.define("linalg_inv_ex").wrt("A", [](Bprop& g) {
    return -product(adjoint(g.out[0]), g.dout[0], adjoint(g.out[0]));
  });
  rules.define("cholesky_inverse").wrt("self", [](Bprop& g) {
    return factor_gradient(g, g["self"], -product(g.out, g.dout, g.out));
  });
  rules.define("linalg_pinv.atol_rtol_tensor")
      .constant_in({"atol", "rtol"})
      .wrt("self", [](Bprop& g) { return pseudoinverse_gradient(g["self"], g.out, g.dout); });
  rules.define("linalg_lstsq").only_results({0, 1}).wrt_all({"self", "b"}, least_squares_rule);
}

// The upper right block of exp([[a^H, dout], [0, a^H]]).
Expr matrix_exp_rule(Bprop& g) {
  const Expr a = adjoint(g["self"]);
  const Expr top = call("cat", {List{a, g.dout}, -1});
  const Expr bottom = call("cat", {List{zeros_like(a), a}, -1});
  const Expr blocks = call("cat", {List{top, bottom}, -2}).call("linalg_matrix_exp");
  return first(blocks, -2, a.size(-1)).call("slice.Tensor", {-1, a.size(-1)});
}

}  // namespace

void define_linalg(Registry& rules) {
  define_determinants(rules);
  define_solvers(rules);
  define_inverses(rules);
  define_factorizations(rules);
  rules.define("linalg_matrix_exp").wrt("self", matrix_exp_rule);
  rules.define("linalg_cross")
      .wrt("self",
           [](Bprop& g) { return call("linalg_cross", {conj(g["other"]), g.dout, g["dim"]}); })
      .wrt("other",
           [](Bprop& g) { return call("linalg_cross", {g.dout, conj(g["self"]), g["dim"]}); });
}

}  // namespace anf::rules
