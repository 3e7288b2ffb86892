// The derivatives of log |det A|, which a wave function of fermions has:
//
//   ∂a log |det A| = tr(∂a A inv(A))
//   ∂a∂b log |det A| = tr(∂a∂b A inv(A)) - tr(∂a A inv(A) ∂b A inv(A))
//
// A singular matrix has no finite inverse, so reverse mode takes over.
#include "transforms/taylor/partials.h"

namespace anf::taylor {

// ∂A inv(A), as [rows, matrices in a row, directions, n, n]. It is one product for each matrix.
Node* Partials::times_inverse(Node* matrices, Node* inverse, const Operator& op) {
  Node* changes = derivative(matrices, op);
  if (!changes) return nullptr;
  const Size& rows = coordinates_.rows;
  const Size n = sizes_of(matrices).back();
  const Size count = divide_exactly(matrices->type.tensor()->numel(), rows * n * n).value();
  const Size stacked = std::max<int64_t>(directions(op), 1);
  changes = algebra_.expanded(changes, shape_of(matrices, rows, directions(op)));
  changes = algebra_.reshaped(changes, {rows, stacked, count, n, n});
  changes = algebra_.call("transpose.int", {algebra_(changes), 1, 2});
  const Expr left = algebra_(algebra_.reshaped(changes, {rows * count, stacked * n, n}));
  const Expr right = algebra_(algebra_.reshaped(inverse, {rows * count, n, n}));
  return algebra_.reshaped(algebra_.call("bmm", {left, right}), {rows, count, stacked, n, n});
}

Node* Partials::through_determinant(Node* call, const Operator& op) {
  Node* matrices = rows_.link(call).operands[0];
  Node* inverse = algebra_.call(
      primitive(Op::GetItem),
      {algebra_.call("linalg_inv_ex", {algebra_(matrices)}), algebra_.builder.constant(0)});
  const auto transposed = [&](Node* x) {
    return algebra_.call("transpose.int", {algebra_(x), -2, -1});
  };
  Terms terms;
  const auto add_sum = [&](const Scaled& product, const Ints& dims) {
    Node* sum = algebra_.call("sum.dim_IntList", {algebra_(product.node), dims});
    terms.push_back(
        {product.scale, algebra_.reshaped(sum, shape_of(call, coordinates_.rows, directions(op)))});
  };
  if (const auto highest = partial(matrices, op)) {
    Node* slope = aligned(transposed(inverse), matrices, directions(op));
    add_sum(algebra_.product(*highest, {1, slope}), {-2, -1});
  }
  const auto subtract_trace = [&](const Operator& a, const Operator& b,
                                  const std::vector<double>& weights) {
    Node* left = times_inverse(matrices, inverse, a);
    Node* right = left ? times_inverse(matrices, inverse, b) : nullptr;
    if (!right) return;
    add_sum(weighted(algebra_.product({-1, left}, {1, transposed(right)}), 2, weights), {2, 3, 4});
  };
  std::map<size_t, std::vector<double>> squares;
  for (const auto& [monomial, coefficient] : op) {
    if (monomial.size() > 2) throw NotCovered("a determinant's third derivative", call->origin);
    if (monomial.size() < 2) continue;
    const size_t source = coordinates_.source_of(monomial[0]);
    if (monomial[0] == monomial[1] && is_stacked(source)) {
      squares[source].resize(coordinates_.count(source));
      squares[source][monomial[0] - coordinates_.starts[source]] = coefficient;
    } else {
      subtract_trace({{{monomial[0]}, 1}}, {{{monomial[1]}, 1}}, {coefficient});
    }
  }
  for (const auto& [source, weights] : squares) {
    subtract_trace(stack_of(source), stack_of(source), weights);
  }
  return terms.empty() ? nullptr : algebra_.total(std::move(terms));
}

}  // namespace anf::taylor
