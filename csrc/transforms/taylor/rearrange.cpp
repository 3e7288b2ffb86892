#include "transforms/taylor/rearrange.h"

#include <algorithm>
#include <numeric>

#include "ops/shapes.h"

namespace anf::taylor {
namespace {

bool has_sizes(const Node* node) { return node->type.tensor() && node->type.tensor()->has_sizes(); }

// For a permutation, the operand's dimensions in their new order, less those of size 1.
std::optional<Ints> new_order(const Node* call) {
  if (!call->calls(Family::Rearrange) || !has_sizes(call->operand(0))) return std::nullopt;
  const Shape& sizes = sizes_of(call->operand(0));
  const auto wrapped = [&](const Type& dim) { return wrap_dim(dim, std::ssize(sizes)); };
  Ints order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  if (call->calls("t")) std::ranges::reverse(order);
  if (call->calls("transpose.int") && !order.empty()) {
    const auto first = wrapped(call->operand(1)->type);
    const auto second = wrapped(call->operand(2)->type);
    if (!first || !second) return std::nullopt;
    std::swap(order[*first], order[*second]);
  }
  for (size_t d = 0; call->calls("permute") && d < order.size(); ++d) {
    const auto dim = wrapped(call->operand(1)->type.elements().at(d));
    if (!dim) return std::nullopt;
    order[d] = *dim;
  }
  std::erase_if(order, [&](int64_t d) { return sizes[d] == 1; });
  return order;
}

// If the call transposes what is a matrix but for dimensions of size 1, that matrix's sizes.
std::optional<Shape> transposed_matrix(const Node* call) {
  const std::optional<Ints> order = new_order(call);
  if (!order || order->size() != 2 || (*order)[0] < (*order)[1]) return std::nullopt;
  const Shape& sizes = sizes_of(call->operand(0));
  return Shape{sizes[(*order)[1]], sizes[(*order)[0]]};
}

bool keeps_order(const Node* call) {
  if (call->calls(Family::Reshape) || call->calls("clone") || call->calls(Op::Materialize)) {
    return true;
  }
  // u[:, 0] of a single column is a reshape, whose gradient needs no zeros.
  if (call->calls("select.int")) {
    return call->operand(2)->type.integer() == 0 && has_sizes(call->operand(0)) &&
           call->type.tensor()->numel() == call->operand(0)->type.tensor()->numel();
  }
  const std::optional<Ints> order = new_order(call);
  return order && std::ranges::is_sorted(*order);
}

// x.T[i] and x.T.unbind()[i]  =>  x[:, i]
Node* column_for_row(Algebra& algebra, const Node* call) {
  const bool is_piece = call->calls(Op::GetItem) && call->operand(0)->calls("unbind.int");
  if (!is_piece && !call->calls("select.int")) return nullptr;
  const Node* inner = is_piece ? call->operand(0) : call;
  const Node* turned = inner->operand(0);
  if (turned->pinned || !transposed_matrix(turned) || sizes_of(turned).size() != 2 ||
      wrap_dim(inner->operand(1)->type, 2) != 0) {
    return nullptr;
  }
  return algebra.call("select.int",
                      {algebra(turned->operand(0)), 1, algebra(call->operand(is_piece ? 1 : 2))});
}

// One step nearer, or null.
Node* simpler(Algebra& algebra, const Node* call) {
  if (!call->primitive() || !has_sizes(call)) return nullptr;
  if (keeps_order(call)) return has_sizes(call->operand(0)) ? call->operand(0) : nullptr;
  if (call->calls("bmm") && sizes_of(call)[0] == 1) {
    const auto matrix = [&](Node* batch) {
      return algebra(algebra.reshaped(batch, {sizes_of(batch)[1], sizes_of(batch)[2]}));
    };
    return algebra.call("mm", {matrix(call->operand(0)), matrix(call->operand(1))});
  }
  const std::optional<Shape> sizes = transposed_matrix(call);
  if (!sizes) return column_for_row(algebra, call);
  if (call->operand(0)->pinned) return nullptr;
  const Node* inner = without_rearrangement(algebra, call->operand(0));
  if (inner->pinned) return nullptr;
  if (transposed_matrix(inner) == Shape{(*sizes)[1], (*sizes)[0]}) return inner->operand(0);
  if (!inner->calls("mm") || sizes_of(inner) != sizes) return nullptr;
  const auto turned = [&](size_t i) {
    return algebra(algebra.call("t", {algebra(inner->operand(i))}));
  };
  return algebra.call("mm", {turned(1), turned(0)});
}

}  // namespace

Node* without_rearrangement(Algebra& algebra, Node* call) {
  const Origin before = std::exchange(algebra.builder.origin, call->origin);
  for (Node* next = simpler(algebra, call); next;
       next = call->pinned ? nullptr : simpler(algebra, call)) {
    call = next;
  }
  algebra.builder.origin = before;
  return call;
}

}  // namespace anf::taylor
