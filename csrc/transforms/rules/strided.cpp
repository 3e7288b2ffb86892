// Views that are given by their place in memory. Two tensors meet where their addresses agree.
#include "transforms/rules/terms.h"

namespace anf::rules {
namespace {

Expr addresses(Bprop& g, const std::vector<Expr>& sizes, const std::vector<Expr>& strides) {
  const Device device = g.out.device();
  Expr result = call("full", {g.constant(List()), 0, DType::Long, None{}, device});
  for (size_t d = 0; d < sizes.size(); ++d) {
    const Expr steps = call("arange", {sizes[d], DType::Long, None{}, device});
    result = unsqueeze(result, -1) + steps * strides[d];
  }
  return result;
}

// A model of the memory that `self` spans. One more cell at each end stands for all that lies
// beyond, which the view may reach too.
struct Memory {
  Expr cells;  // Zeros.
  Expr self;   // The cell of each of self's elements.
  Expr view;   // And of the view's.

  Expr write(const Expr& at, const Expr& values) const {
    return cells.call("index_put", {List{at}, values, true});
  }
  Expr count(const Expr& at) const { return write(at, full(List(), 1, cells)); }
};

Expr read(const Expr& cells, const Expr& at) { return cells.call("index.Tensor", {List{at}}); }

Memory memory_of(Bprop& g) {
  const Expr x = g["self"];
  const TensorType& layout = x.tensor();
  if (!layout.strides) throw NotCovered("its input's strides are not known");
  Size span = 1;
  for (int64_t d = 0; d < x.rank(); ++d) {
    span = span + maximum(layout.sizes[d] - 1, 0) * (*layout.strides)[d];
  }
  if (span.is_unknown()) throw NotCovered("its input's extent is not known");
  const Expr offset = g["storage_offset"];
  const Expr start = offset.is_none() ? g.constant(0) : offset - x.call("sym_storage_offset");
  const Expr view = addresses(g, g["size"].elements(), g["stride"].elements()) + (start + 1);
  return {zeros(List{span + 2}, x),
          addresses(g, x.sizes(), g.constant(*layout.strides).elements()) + 1,
          view.call("clamp", {0, span + 1})};
}

// Elements of `self` that share a cell share its gradient.
Expr as_strided_gradient(Bprop& g) {
  const Memory memory = memory_of(g);
  const Expr totals = read(memory.write(memory.view, g.dout), memory.self);
  return g["self"].tensor().is_dense() ? totals
                                       : totals / read(memory.count(memory.self), memory.self);
}

std::vector<Expr> as_strided_scatter_gradients(Bprop& g) {
  // ATen lays the result out afresh if the input overlaps itself.
  if (!g["self"].tensor().is_dense()) throw NotCovered("its input is not dense");
  const Memory memory = memory_of(g);
  return {where(eq(read(memory.count(memory.view), memory.self), 0), g.dout, 0),
          read(memory.write(memory.self, g.dout), memory.view)};
}

}  // namespace

void define_strided(Registry& rules) {
  rules.define({"as_strided", "as_strided_copy"}).wrt("self", as_strided_gradient);
  rules.define("as_strided_scatter").wrt_all({"self", "src"}, as_strided_scatter_gradients);
  rules.not_differentiable({"sym_storage_offset"});
}

}  // namespace anf::rules
