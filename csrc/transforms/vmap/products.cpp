// Products of matrices and vectors, and linear algebra.
#include <algorithm>

#include "transforms/vmap/rule.h"

namespace anf::vmap {
namespace {

// A matrix or a stack of them, for each sample or for all.
struct Factor {
  Expr matrix;
  bool varies;

  Factor transposed() const { return {matrix.call("transpose.int", {-2, -1}), varies}; }
};

// Where one factor is shared, the samples become more rows of the other.
Expr multiply(const Call& c, const Factor& a, const Factor& b) {
  const Expr &left = a.matrix, &right = b.matrix;
  const bool is_stack = left.rank() - a.varies == 3;
  if (!a.varies && !b.varies) return left.call(is_stack ? "bmm" : "mm", {right});
  if (left.size(-1).equals(1)) return left * right;
  if (!a.varies) return multiply(c, b.transposed(), a.transposed()).call("transpose.int", {-2, -1});
  if (b.varies) {
    return is_stack ? parted(merged(left).call("bmm", {merged(right)}), 0, c.size())
                    : left.call("bmm", {right});
  }
  if (is_stack) {
    return moved(parted(merged(moved(left, 0, 1), 1).call("bmm", {right}), 1, c.size()), 1, 0);
  }
  return reshape(merged(left).call("mm", {right}), List{c.size(), left.size(1), right.size(1)});
}

Factor factor(const Call& c, const char* name) { return {c.as_is(name), c.varies(name)}; }

Factor column(const Call& c, const char* name) {
  return {c.as_is(name).call("unsqueeze", {-1}), c.varies(name)};
}

// beta self + alpha product. PyTorch does not read a term whose weight is 0.
Expr with_addend(const Call& c, const Expr& product) {
  if (c["beta"].real() == 0 || c["alpha"].real() == 0) throw NotCovered("it leaves a term out");
  const Expr self = c.as_is("self");
  const Expr addend = c.varies("self") ? with_rank(self, c.result.tensor()->rank()) : self;
  return product * c["alpha"] + addend * c["beta"];
}

Expr addmm_rule(Call& c) {
  if (c.varies("self") || c.varies("mat2") || c.rank("self") > 1) {
    return with_addend(c, multiply(c, factor(c, "mat1"), factor(c, "mat2")));
  }
  return c.shaped(c.again({{"mat1", merged(c.batch("mat1"))}}));
}

Expr matrix_vector(const Call& c, const char* matrix) {
  return multiply(c, factor(c, matrix), column(c, "vec")).call("squeeze.dim", {-1});
}

// These broadcast the dimensions before their operands' last two, or last one for these vectors.
Expr on_matrices(Call& c, const Changes& changes = {}) {
  const auto core_rank = [](std::string_view name) {
    return name == "pivots" || name == "LU_pivots" ? 1 : 2;
  };
  Changes all = c.batches();
  all.insert(all.end(), changes.begin(), changes.end());
  int64_t stack_rank = 0;
  for (const auto& [name, operand] : all) {
    stack_rank = std::max(stack_rank, operand.in(c.batcher.builder).rank() - 1 - core_rank(name));
  }
  for (auto& [name, operand] : all) {
    operand = with_rank(operand.in(c.batcher.builder), stack_rank + core_rank(name));
  }
  return c.shaped(c.again(all));
}

Expr solve_rule(Call& c) {
  const bool is_vector = c.result.elements()[0].tensor()->rank() < c.rank("A");
  return on_matrices(c,
                     is_vector ? Changes{{"B", c.batch("B").call("unsqueeze", {-1})}} : Changes());
}

}  // namespace

void define_products(Rules& rules) {
  rules.define({"mm", "bmm"},
               [](Call& c) { return multiply(c, factor(c, "self"), factor(c, "mat2")); });
  rules.define({"mv"}, [](Call& c) { return matrix_vector(c, "self"); });
  rules.define({"addmm"}, addmm_rule);
  rules.define({"addmv"}, [](Call& c) { return with_addend(c, matrix_vector(c, "mat")); });
  rules.define({"baddbmm"}, [](Call& c) {
    return with_addend(c, multiply(c, factor(c, "batch1"), factor(c, "batch2")));
  });
  rules.define({"dot"}, [](Call& c) { return sum(c.as_is("self") * c.as_is("tensor"), {-1}); });
  rules.define({"vdot"},
               [](Call& c) { return sum(conj(c.as_is("self")) * c.as_is("other"), {-1}); });

  rules.define(
      {"linalg_cholesky_ex",  "cholesky",          "cholesky_inverse", "cholesky_solve",
       "linalg_inv_ex",       "_linalg_det",       "_linalg_slogdet",  "_linalg_eigh",
       "linalg_eig",          "_linalg_svd",       "linalg_qr",        "linalg_lu",
       "linalg_lu_factor_ex", "lu_unpack",         "linalg_lu_solve",  "linalg_solve_triangular",
       "triangular_solve",    "linalg_matrix_exp", "_cdist_forward",   "_euclidean_dist"},
      [](Call& c) { return on_matrices(c); });
  rules.define({"_linalg_solve_ex"}, solve_rule);
  rules.define({"linalg_pinv.atol_rtol_tensor"},
               [](Call& c) { return c.again({{"self", c.batch("self")}}); });
}

}  // namespace anf::vmap
