// Cholesky, LU, QR, eigenvalue and singular value decompositions.
#include "transforms/rules/matrices.h"

namespace anf::rules::matrix {
namespace {

using enum Triangle;

bool is_tall(const Expr& a) { return (a.size(-2) > a.size(-1)).boolean(); }
bool is_wide(const Expr& a) { return (a.size(-2) < a.size(-1)).boolean(); }
Expr shorter_side(const Expr& a) { return call("num.min", {a.size(-2), a.size(-1)}); }

// The Hermitian matrix with this lower triangle.
Expr mirrored(const Expr& a) {
  if (a.is_zero()) return a;
  const Expr half = lower(a) - a * identity(a) / 2;
  return half + adjoint(half);
}

Expr cholesky_gradient(const Expr& factor, const Expr& dfactor, bool is_upper) {
  const Expr l = is_upper ? adjoint(factor) : factor;
  const Expr dl = is_upper ? adjoint(dfactor) : dfactor;
  const Expr inner = mirrored(product(adjoint(l), dl)) / 2;
  return right_divide(left_divide(adjoint(l), Upper, inner), l, Lower);
}

// The gradient of l u. Only the square blocks of the factors can be divided by.
Expr lu_gradient(const Expr& l, const Expr& u, const Expr& any_dl, const Expr& any_du) {
  const Expr dl = lower(any_dl, -1);
  const Expr du = upper(any_du);
  const Expr inner = accumulate(product(adjoint(l), dl), -product(du, adjoint(u)));
  const Expr l1 = adjoint(first(l, -2, l.size(-1)));
  const Expr u1 = adjoint(first(u, -1, u.size(-2)));
  if (is_tall(l)) {
    const Expr top = left_divide(l1, UnitUpper, -upper(inner));
    return right_divide(accumulate(padded(top, -2, l.size(-2)), dl), u1, Lower);
  }
  const Expr left = right_divide(lower(inner, -1), u1, Lower);
  return left_divide(l1, UnitUpper, accumulate(padded(left, -1, u.size(-1)), du));
}

void define_lu(Registry& rules) {
  rules.define("linalg_lu").only_results({1, 2}).wrt("A", [](Bprop& g) {
    const Expr permuted = lu_gradient(g.out[1], g.out[2], g.dout[1], g.dout[2]);
    return g["pivot"].boolean() ? product(g.out[0], permuted) : permuted;
  });
  rules.define("linalg_lu_factor_ex").wrt("A", [](Bprop& g) {
    const Expr plu = call("lu_unpack", {g.out[0], g.out[1]});
    const Expr k = shorter_side(g["A"]);
    return product(plu[0],
                   lu_gradient(plu[1], plu[2], first(g.dout[0], -1, k), first(g.dout[0], -2, k)));
  });
  rules.define("lu_unpack").only_results({1, 2}).wrt("LU_data", [](Bprop& g) {
    const Expr lu = g["LU_data"];
    if (!g["unpack_data"].boolean()) return g.absent();
    return accumulate(padded(lower(g.dout[1], -1), -1, lu.size(-1)),
                      padded(upper(g.dout[2]), -2, lu.size(-2)));
  });
}

Expr qr_rule(Bprop& g) {
  const std::string& mode = g["mode"].text();
  if (mode == "r" || (mode == "complete" && is_tall(g["A"]))) {
    throw NotCovered("its Q is missing or not unique");
  }
  const Expr q = g.out[0];
  const Expr r = g.out[1];
  const Expr inner = accumulate(product(g.dout[1], adjoint(r)), -product(adjoint(q), g.dout[0]));
  if (!is_wide(r)) {
    return right_divide(accumulate(product(q, mirrored(adjoint(inner))), g.dout[0]), adjoint(r),
                        Lower);
  }
  const Expr square = right_divide(product(q, mirrored(adjoint(inner)) - inner),
                                   adjoint(first(r, -1, r.size(-2))), Lower);
  return accumulate(padded(square, -1, r.size(-1)), product(q, g.dout[1]));
}

// A product of Householder reflections, as q = I - v t v^H.
class Reflections {
 public:
  Reflections(const Expr& packed, const Expr& tau)
      : packed_(packed),
        tau_(tau),
        v_(lower(first(packed, -1, tau.size(-1)), -1) + padded(identity(tau), -2, packed.size(-2))),
        overlaps_(upper(product(adjoint(v_), v_), 1)),
        t_(left_divide(coupling(), UnitUpper, as_column(tau) * identity(tau))) {}

  // The gradients of the packed vectors and of tau, if that of q is left right^H.
  std::vector<Expr> gradients(const Expr& left, const Expr& right) const {
    const Expr dq_v = product(left, adjoint(right), v_);
    const Expr z = left_divide(adjoint(coupling()), UnitLower, -product(adjoint(v_), dq_v));
    const Expr dcoupling = -product(z, adjoint(t_));
    const Expr doverlaps = upper(conj(as_column(tau_)) * dcoupling, 1);
    const Expr dv = product(v_, doverlaps + adjoint(doverlaps)) - product(dq_v, adjoint(t_)) -
                    product(product(right, adjoint(left), v_), t_);
    return {padded(lower(dv, -1), -1, packed_.size(-1)),
            diagonal(z + product(dcoupling, adjoint(overlaps_)))};
  }

 private:
  // With ones on its diagonal, this times t is diag(tau).
  Expr coupling() const { return as_column(tau_) * overlaps_; }

  Expr packed_;
  Expr tau_;
  Expr v_;
  Expr overlaps_;
  Expr t_;
};

void define_qr(Registry& rules) {
  rules.define("linalg_qr").wrt("A", qr_rule);
  rules.define("linalg_householder_product").wrt_all({"input", "tau"}, [](Bprop& g) {
    // Eager gives None where there is nothing to reflect.
    if (g["input"].numel().equals(0) || g["tau"].numel().equals(0))
      return std::vector{g.absent(), g.absent()};
    const Expr columns = padded(identity(g.out), -2, g.out.size(-2));
    return Reflections(g["input"], g["tau"]).gradients(g.dout, columns);
  });
  rules.define("ormqr")
      .wrt_all({"self", "input2"},
               [](Bprop& g) {
                 if (g["self"].numel().equals(0) || g["input2"].numel().equals(0))
                   return std::vector{g.absent(), g.absent()};
                 const bool left = g["left"].boolean();
                 Expr a = left ? g.dout : adjoint(g["input3"]);
                 Expr b = left ? g["input3"] : adjoint(g.dout);
                 if (g["transpose"].boolean()) std::swap(a, b);
                 return Reflections(g["self"], g["input2"]).gradients(a, b);
               })
      .wrt("input3", [](Bprop& g) {
        return call("ormqr",
                    {g["self"], g["input2"], g.dout, g["left"], !g["transpose"].boolean()});
      });
}

// a[i, j] / (values[j] - values[i]) off the diagonal, and 0 on it.
Expr over_gaps(const Expr& a, const Expr& values) {
  const Expr unit = identity(values);
  return a * (1 - unit) / (as_row(values) - as_column(values) + unit);
}

Expr diagonal_matrix(const Expr& values, const Expr& like) {
  return as_row(values) * identity(like);
}

Expr skew(const Expr& a) { return a - adjoint(a); }

Expr eigh_rule(Bprop& g) {
  const bool has_vectors = g["compute_v"].boolean();
  const Expr v = (has_vectors ? g.out : call("_linalg_eigh", {g["A"], g["UPLO"]}))[1];
  const Expr dv = has_vectors ? g.dout[1] : g.absent();
  const Expr turn = over_gaps(skew(product(adjoint(v), dv)) / 2, g.out[0]);
  return product(accumulate(v * as_row(g.dout[0]), product(v, turn)), adjoint(v));
}

Expr eig_rule(Bprop& g) {
  const Expr v = g.out[1];
  const Expr dv = g.dout[1];
  const Expr vh = adjoint(v);
  // The vectors have unit length, so a change along one of them is no change.
  const Expr across = dv - v * real_term(sum(conj(v) * dv, {-2}, true));
  const Expr inner =
      accumulate(diagonal_matrix(g.dout[0], v), over_gaps(product(vh, across), conj(g.out[0])));
  return call("_linalg_solve_ex", {vh, product(inner, vh)})[0];
}

Expr svd_rule(Bprop& g) {
  const Expr a = g["A"];
  const bool has_vectors = g["compute_uv"].boolean();
  const Expr usv = has_vectors ? g.out : a.call("_linalg_svd");
  const Expr s = g.out[1];
  // Vectors beyond the singular values are arbitrary, and PyTorch ignores their gradients.
  const Expr u = first(usv[0], -1, s.size(-1));
  const Expr vh = first(usv[2], -2, s.size(-1));
  const Expr du = has_vectors ? first(g.dout[0], -1, s.size(-1)) : g.absent();
  const Expr dvh = has_vectors ? first(g.dout[2], -2, s.size(-1)) : g.absent();

  const Expr u_turn = skew(product(adjoint(u), du));
  const Expr v_turn = skew(product(vh, adjoint(dvh)));
  Expr inner = over_gaps(accumulate(u_turn * as_row(s), as_column(s) * v_turn), s * s);
  if (a.is_complex()) inner = accumulate(inner, diagonal_matrix(diagonal(u_turn) / (2 * s), u));
  Expr left = accumulate(u * as_row(g.dout[1]), product(u, inner));
  if (!du.is_zero() && is_tall(a)) {
    left = accumulate(left, (du - product(u, adjoint(u), du)) / as_row(s));
  }
  if (dvh.is_zero() || !is_wide(a)) return product(left, vh);
  const Expr outside = (dvh - product(product(dvh, adjoint(vh)), vh)) / as_column(s);
  return accumulate(product(left, vh), product(u, outside));
}

}  // namespace

void define_factorizations(Registry& rules) {
  rules.define("linalg_cholesky_ex").wrt("self", [](Bprop& g) {
    return cholesky_gradient(g.out[0], g.dout[0], g["upper"].boolean());
  });
  rules.define("cholesky").wrt("self", [](Bprop& g) {
    return cholesky_gradient(g.out, g.dout, g["upper"].boolean());
  });
  define_lu(rules);
  define_qr(rules);
  rules.define("_linalg_eigh").wrt("A", eigh_rule);
  rules.define("linalg_eig").wrt("self", eig_rule);
  rules.define("_linalg_svd").wrt("A", svd_rule);
}

}  // namespace anf::rules::matrix
