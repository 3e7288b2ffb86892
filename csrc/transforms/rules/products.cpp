// Products of matrices and vectors.
#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

Expr conjugate_transpose(const Expr& x) { return transposed(conj(x)); }

bool is_column_major(const Expr& x) {
  const std::optional<Shape>& strides = x.tensor().strides;
  return strides && strides->end()[-2] == 1 && strides->back().hint() > 1;
}

// The gradients of a and b in a @ b. Each takes its input's layout, so that the gradient of a
// transposed weight is contiguous once it has been transposed back.
Expr left_gradient(const Expr& dout, const Expr& a, const Expr& b) {
  return is_column_major(a) ? transposed(matrix_product(conj(b), transposed(dout)))
                            : matrix_product(dout, conjugate_transpose(b));
}

Expr right_gradient(const Expr& dout, const Expr& a, const Expr& b) {
  return is_column_major(b) ? transposed(matrix_product(transposed(dout), conj(a)))
                            : matrix_product(conjugate_transpose(a), dout);
}

// Some products have the form beta self + alpha (a @ b).
Expr scaled(Bprop& g, const Expr& gradient) {
  return g.has("alpha") ? gradient * conj(g["alpha"]) : gradient;
}

Expr addend_gradient(Bprop& g) { return g.dout * conj(g["beta"]); }

// addbmm sums over its batch.
Expr dout_for_each(Bprop& g, const Expr& batch) {
  if (g.out.rank() == batch.rank()) return g.dout;
  return expand(g.dout, List{batch.size(0), g.out.size(0), g.out.size(1)});
}

Rule& matrix_matrix(Rule& rule, const char* a, const char* b) {
  return rule
      .wrt(a,
           [=](Bprop& g) { return scaled(g, left_gradient(dout_for_each(g, g[a]), g[a], g[b])); })
      .wrt(b,
           [=](Bprop& g) { return scaled(g, right_gradient(dout_for_each(g, g[a]), g[a], g[b])); });
}

Rule& matrix_vector(Rule& rule, const char* matrix) {
  // As a matrix product, the gradient can be added to a sum as it is computed.
  return rule
      .wrt(matrix,
           [=](Bprop& g) {
             return scaled(g,
                           left_gradient(unsqueeze(g.dout, 1), g[matrix], unsqueeze(g["vec"], 1)));
           })
      .wrt("vec", [=](Bprop& g) {
        return scaled(g, conjugate_transpose(g[matrix]).call("mv", {g.dout}));
      });
}

// out = Σ i1 i2 i3 over `sumdim`, once each factor has been given its `expand` dimensions. A
// factor's gradient has the same form, with dout in its place and the two lists exchanged.
Rule::Formula trilinear_gradient(size_t factor) {
  return [factor](Bprop& g) {
    std::vector x = {conj(g["i1"]), conj(g["i2"]), conj(g["i3"])};
    std::vector dims = {g["expand1"], g["expand2"], g["expand3"], g["sumdim"]};
    x[factor] = g.dout;
    std::swap(dims[factor], dims[3]);
    return call("_trilinear", {x[0], x[1], x[2], dims[0], dims[1], dims[2], dims[3]});
  };
}

}  // namespace

void define_products(Registry& rules) {
  matrix_matrix(rules.define({"mm", "bmm"}), "self", "mat2");
  matrix_matrix(rules.define("addmm"), "mat1", "mat2").wrt("self", addend_gradient);
  matrix_matrix(rules.define({"baddbmm", "addbmm"}), "batch1", "batch2")
      .wrt("self", addend_gradient);

  matrix_vector(rules.define("mv"), "self");
  matrix_vector(rules.define("addmv"), "mat").wrt("self", addend_gradient);

  rules.define("addr")
      .wrt("self", addend_gradient)
      .wrt(
          "vec1",
          [](Bprop& g) { return scaled(g, g.dout.call("mv", {conj(promoted(g["vec2"], g.out))})); })
      .wrt("vec2", [](Bprop& g) {
        return scaled(g, transposed(g.dout).call("mv", {conj(promoted(g["vec1"], g.out))}));
      });

  rules.define("dot")
      .wrt("self", [](Bprop& g) { return g.dout * conj(g["tensor"]); })
      .wrt("tensor", [](Bprop& g) { return g.dout * conj(g["self"]); });

  // out = Σ conj(self) other
  rules.define("vdot")
      .wrt("self", [](Bprop& g) { return conj(g.dout) * g["other"]; })
      .wrt("other", [](Bprop& g) { return g.dout * g["self"]; });

  rules.define("_trilinear")
      .wrt("i1", trilinear_gradient(0))
      .wrt("i2", trilinear_gradient(1))
      .wrt("i3", trilinear_gradient(2));
}

}  // namespace anf::rules
