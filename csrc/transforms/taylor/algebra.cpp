#include "transforms/taylor/algebra.h"

#include <algorithm>
#include <cmath>

namespace anf::taylor {
namespace {

// Each node once, oldest first, and the number last.
Terms merged(Terms terms) {
  std::ranges::stable_sort(
      terms, {}, [](const Scaled& term) { return term.node ? term.node->id : UINT64_MAX; });
  Terms distinct;
  for (const Scaled& term : terms) {
    if (!distinct.empty() && distinct.back().node == term.node) {
      distinct.back().scale += term.scale;
    } else {
      distinct.push_back(term);
    }
  }
  return distinct;
}

}  // namespace

Node* Algebra::call(const Primitive* primitive, const Nodes& operands) {
  Nodes key = operands;
  key.push_back(builder.constant(primitive));
  Node*& found = calls_[std::move(key)];
  if (!found) found = builder.call(primitive, operands);
  const TensorType* type = found->type.tensor();
  if (found->type.is(Kind::Any) || (type && !type->has_sizes())) {
    throw NotCovered("the sizes of " + primitive->label + " are not known", builder.origin);
  }
  return found;
}

Node* Algebra::call(std::string_view name, Operands operands) {
  Nodes nodes;
  for (const Operand& operand : operands) nodes.push_back(operand.in(builder).node());
  return call(primitive(name), nodes);
}

Node* Algebra::reshaped(Node* tensor, const Shape& sizes) {
  if (tensor->calls("view") && !tensor->pinned && sizes_of(tensor->operand(0)) == sizes) {
    return tensor->operand(0);
  }
  return sizes_of(tensor) == sizes ? tensor : call("view", {(*this)(tensor), sizes});
}

Node* Algebra::expanded(Node* tensor, const Shape& sizes) {
  return sizes_of(tensor) == sizes ? tensor : call("expand", {(*this)(tensor), sizes});
}

Node* Algebra::filled(const Shape& sizes, double value, const TensorType& like) {
  return call("full", {sizes, value, like.dtype, None{}, like.device});
}

Node* Algebra::vector(const std::vector<double>& values, const TensorType& like) {
  Nodes runs;
  for (auto start = values.begin(); start != values.end();) {
    const auto end = std::find_if(start + 1, values.end(), [&](double x) { return x != *start; });
    runs.push_back(filled({end - start}, *start, like));
    start = end;
  }
  return runs.size() == 1 ? runs[0] : call("cat", {(*this)(call(primitive(Op::Tuple), runs)), 0});
}

Node* Algebra::times(Node* node, double factor) {
  return factor == 1 ? node : product({1, node}, {1, builder.constant(factor)}).node;
}

Scaled Algebra::product(const Scaled& a, const Scaled& b) {
  if (!a.node || !b.node) return {a.scale * b.scale, a.node ? a.node : b.node};
  const auto rank = [](const Node* node) { return std::pair(node->type.is_number(), node->id); };
  const auto [first, second] = std::ranges::minmax({a.node, b.node}, {}, rank);
  const char* name = first->type.is_number() ? "num.mul" : "mul.Tensor";
  return {a.scale * b.scale, call(primitive(name), {first, second})};
}

Node* Algebra::total(Terms terms) {
  terms = merged(std::move(terms));
  // A term with no factor goes first, so that each of the others can be added or subtracted.
  std::ranges::stable_partition(terms, [](const Scaled& x) { return x.node && x.scale == 1; });
  Node* sum = nullptr;
  for (const Scaled& term : terms) {
    const double factor = sum ? std::abs(term.scale) : term.scale;
    Node* part = term.node ? times(term.node, factor) : builder.constant(factor);
    const bool subtracts = term.scale < 0;
    if (!sum) {
      sum = part;
    } else if (!sum->type.is_number()) {
      sum = call(primitive(subtracts ? "sub.Tensor" : "add.Tensor"), {sum, part});
    } else {
      sum = (subtracts ? (*this)(sum) - (*this)(part) : (*this)(sum) + (*this)(part)).node();
    }
  }
  return sum;
}

Scaled Algebra::factored(Terms terms) {
  terms = merged(std::move(terms));
  if (terms.size() == 1) return terms[0];
  const auto size = [](const Scaled& term) { return term.node ? std::abs(term.scale) : -1; };
  const double largest = std::ranges::max(terms, {}, size).scale;
  if (!std::isnormal(largest)) return {1, total(std::move(terms))};
  for (Scaled& term : terms) term.scale /= largest;
  return {largest, total(std::move(terms))};
}

}  // namespace anf::taylor
