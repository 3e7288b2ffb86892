#include "transforms/taylor/links.h"

#include <algorithm>

#include "ops/shapes.h"
#include "transforms/rules/registry.h"
#include "transforms/taylor/formulas.h"
#include "transforms/taylor/rearrange.h"

namespace anf::taylor {
namespace {

using enum Link::Sort;

bool is_one_of(const Node* call, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, call->primitive()->name) != names.end();
}

bool replaces_part(const Node* call) {
  return is_one_of(call, {"select_scatter", "slice_scatter"});
}

const Node* without_getitem(const Node* call) {
  return call->calls(Op::GetItem) ? call->operand(0) : call;
}

// Whether the call names the dimensions that it works along, and the first is not among them.
bool spares_first_dim(const Node* call, int64_t rank) {
  bool names_any = false;
  for (const char* name : {"dim", "dims", "dim0", "dim1", "dim2"}) {
    const int position = call->primitive()->position(name);
    if (position < 0) continue;
    const Type& named = call->operand(position)->type;
    for (const Type& dim : named.is(Kind::Tuple) ? named.elements() : std::vector{named}) {
      if (wrap_dim(dim, rank).value_or(0) == 0) return false;
      names_any = true;
    }
  }
  return names_any;
}

// x[:, i] or x[:, i, j]. Index tensors with a gap between them would move to the front.
bool indexes_within_rows(const Node* call) {
  const std::vector<Type>& indices = call->operand(1)->type.elements();
  const auto is_none = [](const Type& index) { return index.is(Kind::None); };
  const auto first = std::ranges::find_if_not(indices, is_none);
  return first != indices.begin() &&
         std::all_of(std::find_if(first, indices.end(), is_none), indices.end(), is_none);
}

bool is_linear_within_rows(const Node* call, int64_t rank) {
  if (call->calls("mm")) return true;
  if (call->calls("index.Tensor")) return indexes_within_rows(call);
  if (is_one_of(call, {"triu", "tril"})) return rank > 2;
  if (call->calls("repeat")) {
    const std::vector<Type>& counts = call->operand(1)->type.elements();
    return std::ssize(counts) == rank && counts[0].integer() == 1;
  }
  if (call->calls("constant_pad_nd")) {
    const Value* filling = call->operand(2)->type.constant();
    return std::ssize(call->operand(1)->type.elements()) < 2 * rank && filling &&
           filling->number() == 0;
  }
  if (call->calls("permute")) return wrap_dim(call->operand(1)->type.elements().at(0), rank) == 0;
  const bool is_linear = call->calls(Family::Sum) || call->calls(Family::Mean) ||
                         call->calls(Family::Split) || replaces_part(call) ||
                         is_one_of(call, {"select.int", "slice.Tensor", "transpose.int", "diagonal",
                                          "flip", "roll", "cumsum", "index_select"});
  return is_linear && spares_first_dim(call, rank);
}

Link link_of_concat(const Node* call) {
  const Node* list = call->operand(0);
  const int64_t rank = call->type.tensor()->rank();
  if (!list->calls(Op::Tuple) || !spares_first_dim(call, rank)) return {};
  Nodes parts;
  for (Node* part : list->operands()) {
    const TensorType* type = parts.emplace_back(part->current())->type.tensor();
    if (!type || !type->has_sizes() || type->rank() != rank - call->calls("stack")) return {};
  }
  return {Linear, std::move(parts)};
}

}  // namespace

Link link_of(Algebra& algebra, Node* call) {
  const Node* inner = without_getitem(call);
  if (!inner->primitive() || inner->primitive()->has_effect || inner->operands().empty()) return {};
  if (Node* same = without_rearrangement(algebra, call); same != call) return {Reshape, {same}};
  if (Node* formula = formula_of(algebra, call)) return {Formula, {formula}};
  if (inner->calls("_linalg_slogdet") && inner != call && call->operand(1)->type.integer() == 1) {
    return {Determinant, {inner->operand(0)}};
  }
  if (inner != call && !inner->calls(Family::Split)) return {};
  if (call->calls(Family::Concat)) return link_of_concat(call);
  if (call->calls(Family::Elementwise) && Registry::instance().covers(*call->primitive())) {
    Link link{Elementwise};
    for (size_t i = 0; i < call->operands().size(); ++i) {
      if (Registry::instance().carries(call, i)) link.operands.push_back(call->operand(i));
    }
    return link;
  }
  Node* first = inner->operand(0);
  if (!first->type.tensor() || first->type.tensor()->rank() == 0) return {};
  if (call->calls(Op::After) || call->calls("_to_copy")) return {Reshape, {first}};
  if (call->calls("expand")) return {Expand, {first}};
  if (call->calls("copy")) return {Expand, {call->operand(1)}, {first}};
  if (!is_linear_within_rows(inner, first->type.tensor()->rank())) return {};
  if (call->calls("mm")) return {Linear, {first}, {call->operand(1)}};
  return {Linear, replaces_part(call) ? Nodes{first, call->operand(1)} : Nodes{first}};
}

Node* call_linear(Algebra& algebra, const Node* call, const Nodes& operands) {
  const Node* inner = without_getitem(call);
  Nodes arguments(inner->operands().begin(), inner->operands().end());
  if (call->calls(Family::Concat)) {
    arguments[0] = algebra.call(primitive(Op::Tuple), operands);
  } else {
    std::ranges::copy(operands, arguments.begin());
  }
  Node* result = algebra.call(inner->primitive(), arguments);
  return inner == call ? result : algebra.call(call->primitive(), {result, call->operand(1)});
}

bool drops_elements(const Node* call) {
  if (call->calls(Op::GetItem) || replaces_part(call) ||
      is_one_of(call, {"index.Tensor", "index_select", "triu", "tril", "constant_pad_nd"})) {
    return true;
  }
  return call->primitive()->is_view &&
         call->type.tensor()->numel() != call->operand(0)->type.tensor()->numel();
}

}  // namespace anf::taylor
