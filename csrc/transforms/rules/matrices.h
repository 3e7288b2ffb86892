// Batches of matrices, for the rules of linear algebra. An absent operand gives an absent result.
#pragma once

#include "transforms/rules/registry.h"

namespace anf::rules::matrix {

inline Expr transpose(const Expr& a) { return a.call("transpose.int", {-2, -1}); }
inline Expr adjoint(const Expr& a) { return conj(transpose(a)); }
inline Expr lower(const Expr& a, int64_t diagonal = 0) { return a.call("tril", {diagonal}); }
inline Expr upper(const Expr& a, int64_t diagonal = 0) { return a.call("triu", {diagonal}); }
inline Expr diagonal(const Expr& a) { return a.call("diagonal", {0, -2, -1}); }
inline Expr as_row(const Expr& v) { return v.call("unsqueeze", {-2}); }
inline Expr as_column(const Expr& v) { return v.call("unsqueeze", {-1}); }

// These keep the dtype: x = real_term(x) + imaginary_term(x).
inline Expr real_term(const Expr& x) { return x.is_complex() ? (x + conj(x)) / 2 : x; }
inline Expr imaginary_term(const Expr& x) { return (x - conj(x)) / 2; }

// With as many rows and columns as `like` has columns.
inline Expr identity(const Expr& like) {
  return call("eye", {like.size(-1), like.dtype(), None{}, like.device()});
}

// The first `count` rows (dim -2) or columns (dim -1).
inline Expr first(const Expr& a, int64_t dim, const Expr& count) {
  return a.call("slice.Tensor", {dim, 0, count});
}

// Adds zeros along `dim` until it has this size.
inline Expr padded(const Expr& a, int64_t dim, const Expr& size) {
  if (a.is_zero()) return a;
  return a.call("constant_pad_nd",
                {dim == -1 ? List{0, size - a.size(dim)} : List{0, 0, 0, size - a.size(dim)}});
}

// Broadcasts the batch dimensions.
inline Expr product(const Expr& a, const Expr& b) {
  if (a.is_zero() || b.is_zero()) return a.is_zero() ? a : b;
  const int64_t rank = std::max(a.rank(), b.rank());
  if (rank == 2) return call("mm", {a, b});
  const Expr one = Operand(1).in(a.builder());
  std::vector<Expr> batch;
  Expr count = one;
  for (int64_t d = -rank; d < -2; ++d) {
    const Expr left = -d > a.rank() ? one : a.size(d);
    const Expr right = -d > b.rank() ? one : b.size(d);
    batch.push_back(call("num.where", {eq(left, 1), right, left}));
    count = count * batch.back();
  }
  const auto batched = [&](const Expr& rows, const Expr& columns) {
    std::vector<Expr> sizes = batch;
    sizes.insert(sizes.end(), {rows, columns});
    return sizes;
  };
  const auto flat = [&](const Expr& x) {
    return reshape(expand(x, batched(x.size(-2), x.size(-1))), List{count, x.size(-2), x.size(-1)});
  };
  return reshape(call("bmm", {flat(a), flat(b)}), batched(a.size(-2), b.size(-1)));
}

inline Expr product(const Expr& a, const Expr& b, const Expr& c) {
  return product(a, product(b, c));
}

enum class Triangle { Lower, Upper, UnitLower, UnitUpper };

inline Expr solve_triangular(const Expr& a, Triangle shape, const Expr& b, bool left) {
  const bool is_upper = shape == Triangle::Upper || shape == Triangle::UnitUpper;
  const bool is_unit = shape == Triangle::UnitLower || shape == Triangle::UnitUpper;
  return call("linalg_solve_triangular", {a, b, is_upper, left, is_unit});
}

// a^-1 b, and b a^-1.
inline Expr left_divide(const Expr& a, Triangle shape, const Expr& b) {
  return solve_triangular(a, shape, b, true);
}
inline Expr right_divide(const Expr& b, const Expr& a, Triangle shape) {
  return solve_triangular(a, shape, b, false);
}

void define_factorizations(Registry& rules);

}  // namespace anf::rules::matrix
