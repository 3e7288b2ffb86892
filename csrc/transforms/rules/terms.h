// Terms that the formulas of tensor operators share.
#pragma once

#include "transforms/rules/rules.h"

namespace anf::rules {

// Parts of the reductions, the views and indexing that have files of their own.
void define_norms(Registry& rules);
void define_strided(Registry& rules);
void define_embeddings(Registry& rules);

inline namespace terms {

inline Expr pass_through(Bprop& g) { return g.dout; }

// Zeros of `like`'s type that are absent when `dout` is. A product with 0 would turn inf into NaN.
inline Expr zero_gradient(const Expr& dout, const Expr& like) {
  return dout.call("new_zeros", {like.sizes(), like.dtype(), None{}, like.device()});
}

// The result is locally constant in these inputs. Their gradients are zeros, and not absent.
inline Rule& flat_in(Rule& rule, const Rule::Names& inputs) {
  for (std::string_view input : inputs) {
    rule.wrt(input, [input](Bprop& g) { return zero_gradient(g.dout, g[input]); });
  }
  return rule;
}

// A number becomes a 0-d tensor of `like`'s dtype, and a tensor is cast to it.
inline Expr promoted(const Expr& x, const Expr& like) {
  return x.type().is_number() ? full(List(), x, like) : cast(x, like.dtype());
}

inline Expr both(const Expr& a, const Expr& b) { return a.call("logical_and", {b}); }
inline Expr either(const Expr& a, const Expr& b) { return a.call("logical_or", {b}); }
inline Expr is_nan(const Expr& x) { return ne(x, x); }

// 1 where the mask holds and 0 elsewhere, in `like`'s dtype.
inline Expr indicator(const Expr& mask, const Expr& like) {
  return where(mask, full(List(), 1, like), 0);
}

inline Expr square(const Expr& x) { return x * x; }

inline Expr power(const Expr& x, const Expr& exponent) {
  if (exponent.type().is_number()) {
    return exponent.equals(1) ? x : x.call("pow.Tensor_Scalar", {exponent});
  }
  return x.call("pow.Tensor_Tensor", {exponent});
}

inline Expr unsqueeze(const Expr& x, int64_t dim) { return x.call("unsqueeze", {dim}); }

inline Expr slice(const Expr& x, int64_t dim, const Operand& start, const Operand& end) {
  return x.call("slice.Tensor", {dim, start, end});
}

// Of a matrix, or of each in a batch.
inline Expr transposed(const Expr& x) {
  return x.rank() == 2 ? x.call("t") : x.call("transpose.int", {-2, -1});
}

inline Expr matrix_product(const Expr& a, const Expr& b) {
  if (a.rank() > 3) throw NotCovered("its matrices have several batch dimensions");
  return a.call(a.rank() == 2 ? "mm" : "bmm", {b});
}

// A complex tensor as pairs of real and imaginary parts, in a new last dimension.
inline Expr complex_parts(const Expr& z) { return z.call("resolve_conj").call("view_as_real"); }
inline Expr real_part(const Expr& z) { return complex_parts(z).call("select.int", {-1, 0}); }
inline Expr imaginary_part(const Expr& z) { return complex_parts(z).call("select.int", {-1, 1}); }

}  // namespace terms
}  // namespace anf::rules
