#include "transforms/taylor/columns.h"

#include "ops/aliasing.h"
#include "ops/infer.h"
#include "ops/shapes.h"

namespace anf::taylor {
namespace {

// One column of an operand, times a number.
struct Reading {
  Node* operand;
  int64_t column;
  double factor = 1;
};
using Readings = std::optional<std::vector<Reading>>;

constexpr int64_t kMostParts = 1 << 18;  // A sum that reuses its terms can have very many.

// The sizes within a row, and a column's index along each.
struct Place {
  Place(const Node* tensor, int64_t column)
      : sizes(evaluate(std::span(sizes_of(tensor)).subspan(1))), index(sizes.size()) {
    for (size_t d = sizes.size(); d-- > 0; column /= sizes[d]) index[d] = column % sizes[d];
  }

  int64_t column() const {
    int64_t flat = 0;
    for (size_t d = 0; d < sizes.size(); ++d) flat = flat * sizes[d] + index[d];
    return flat;
  }

  void erase(size_t d) {
    sizes.erase(sizes.begin() + static_cast<ptrdiff_t>(d));
    index.erase(index.begin() + static_cast<ptrdiff_t>(d));
  }

  Ints sizes, index;
};

// Whether a tensor that is broadcast to `result` spans its rows.
bool spans_rows(const Node* operand, const Node* result) {
  const Shape& sizes = sizes_of(operand);
  return sizes.size() == sizes_of(result).size() && sizes[0] == sizes_of(result)[0];
}

// The column of an operand that is broadcast to this one of the result.
int64_t broadcast_column(const Node* operand, const Node* result, int64_t column) {
  if (!operand->type.tensor()) return 0;
  Place place(result, column);
  const Shape& sizes = sizes_of(operand);
  for (size_t back = 1; back <= place.sizes.size(); ++back) {
    if (back <= sizes.size() && sizes[sizes.size() - back] != 1) continue;
    place.sizes[place.sizes.size() - back] = 1;
    place.index[place.index.size() - back] = 0;
  }
  return place.column();
}

std::optional<double> constant_in(const Node* node) {
  return node->type.constant() ? node->type.constant()->number() : std::nullopt;
}

Readings read_arithmetic(const Node* call, int64_t column) {
  const auto read = [&](size_t i, double factor) {
    return Reading{call->operand(i), broadcast_column(call->operand(i), call, column), factor};
  };
  for (const Node* operand : call->operands()) {
    const TensorType* type = operand->type.tensor();
    if (type && (type->dtype != call->type.tensor()->dtype || !type->has_sizes())) return {};
    // A vector of several numbers that all rows share has no column that could stand for it.
    if (type && !spans_rows(operand, call) && type->numel() != 1) return {};
  }
  if (call->calls("neg")) return {{read(0, -1)}};
  const auto last = constant_in(call->operand(call->operands().size() - 1));
  if (!last || !std::isnormal(*last)) return {};
  if (call->calls("mul.Tensor") || call->calls("mul.Scalar")) return {{read(0, *last)}};
  if (call->calls("div.Tensor") || call->calls("div.Scalar")) return {{read(0, 1 / *last)}};
  if (call->calls("add.Tensor")) return {{read(0, 1), read(1, *last)}};
  if (call->calls("sub.Tensor")) return {{read(0, 1), read(1, -*last)}};
  if (call->calls("rsub.Scalar")) return {{read(0, -*last), read(1, 1)}};
  return {};
}

Readings read_sum(const Node* call, int64_t column) {
  const auto is_summed = summed_dims(*call->primitive(), types_of(call->operands()));
  if (!is_summed) return {};
  Node* operand = call->operand(0);
  std::vector<Reading> readings;
  for (int64_t i = 0; i < columns_of(operand, sizes_of(operand)[0]); ++i) {
    Place place(operand, i);
    for (size_t d = place.sizes.size(); d-- > 0;) {
      if ((*is_summed)[d + 1]) place.erase(d);
    }
    if (place.column() == column) readings.push_back({operand, i});
  }
  for (Reading& reading : readings) {
    if (call->calls(Family::Mean)) reading.factor /= static_cast<double>(readings.size());
  }
  return readings;
}

Readings read_concat(const Node* call, const Nodes& parts, int64_t column) {
  Place place(call, column);
  const size_t d = wrap_dim(call->operand(1)->type, call->type.tensor()->rank()).value() - 1;
  if (call->calls("stack")) {
    Node* part = parts[place.index[d]];
    place.erase(d);
    return {{{part, place.column()}}};
  }
  for (Node* part : parts) {
    place.sizes[d] = sizes_of(part)[d + 1].constant().value();
    if (place.index[d] < place.sizes[d]) return {{{part, place.column()}}};
    place.index[d] -= place.sizes[d];
  }
  return {};
}

Readings read_scatter(const Node* call, int64_t column) {
  Place place(call, column);
  const size_t d = wrap_dim(call->operand(2)->type, call->type.tensor()->rank()).value() - 1;
  const auto index = from_front(call->operand(3)->type.size(), place.sizes[d]).constant();
  if (!index) return {};
  if (place.index[d] != index) return {{{call->operand(0), column}}};
  place.erase(d);
  return {{{call->operand(1), place.column()}}};
}

Readings read_diagonal(const Node* call, int64_t column) {
  const Shape& sizes = sizes_of(call->operand(0));
  if (sizes.size() != 3 || constant_in(call->operand(1)) != 0) return {};
  return {{{call->operand(0), column * (sizes[2].constant().value() + 1)}}};
}

// The view's offset and strides on a contiguous tensor say which column it shows.
Readings read_view(const Node* call, int64_t column) {
  const Node* inner = call->calls(Op::GetItem) ? call->operand(0) : call;
  std::vector<Type> types = types_of(inner->operands());
  const TensorType whole = *types[0].tensor();
  types[0] = TensorType::dense(whole.dtype, whole.device, whole.sizes);
  const auto views = infer_views(*inner->primitive(), types);
  const auto piece = inner == call ? 0 : call->operand(1)->type.integer();
  if (!views || piece < 0 || piece >= std::ssize(*views)) return {};
  const View& view = (*views)[piece.value()];
  if (!view.type.strides || view.type.sizes != sizes_of(call)) return {};
  const Place place(call, column);
  Size offset = view.offset;
  for (size_t d = 0; d < place.index.size(); ++d) {
    offset = offset + (*view.type.strides)[d + 1] * place.index[d];
  }
  if (!offset.constant()) return {};
  return {{{inner->operand(0), *offset.constant()}}};
}

bool stops_gradient(const Node* call) { return call->calls("detach") || call->calls(Op::Stop); }

// The columns that a call's column is a sum of. Whether there are any doesn't depend on `column`.
Readings read(const Node* call, const Link& link, int64_t column) {
  if (link.sort == Link::Sort::Elementwise) return read_arithmetic(call, column);
  if (link.sort == Link::Sort::Determinant) return {};
  for (const Node* operand : link.operands) {
    if (!columns_of(operand, sizes_of(call)[0]) || sizes_of(operand)[0] != sizes_of(call)[0] ||
        operand->type.tensor()->dtype != call->type.tensor()->dtype) {
      return {};
    }
  }
  Node* first = link.operands[0];
  if (link.sort == Link::Sort::Reshape) return {{{first, column}}};
  if (link.sort == Link::Sort::Expand) {
    if (!spans_rows(first, call)) return {};
    return {{{first, broadcast_column(first, call, column)}}};
  }
  if (call->calls(Family::Sum) || call->calls(Family::Mean)) return read_sum(call, column);
  if (call->calls(Family::Concat)) return read_concat(call, link.operands, column);
  if (call->calls("select_scatter")) return read_scatter(call, column);
  return call->calls("diagonal") ? read_diagonal(call, column) : read_view(call, column);
}

}  // namespace

Coordinates::Coordinates(Nodes all) : sources(std::move(all)), starts{0} {
  rows = sizes_of(sources[0])[0];
  for (const Node* source : sources) {
    starts.push_back(starts.back() + static_cast<int>(columns_of(source, rows).value()));
  }
}

size_t Coordinates::source_of(int coordinate) const {
  return std::ranges::upper_bound(starts, coordinate) - starts.begin() - 1;
}

Columns::Columns(Algebra& algebra, Rows& rows, const Coordinates& coordinates, NodeSpan calls)
    : algebra_(algebra), rows_(rows), coordinates_(coordinates) {
  // In order, so that no later question recurses far.
  for (Node* call : calls) {
    for (const Use use : {Use::Value, Use::Derivative}) is_traced(call, use);
  }
}

bool Columns::is_gradient(const Node* node) const {
  const Request* request = rows_.request_of(node);
  return request && std::ranges::count(coordinates_.sources, request->sources[0]) > 0;
}

// Whether following its columns back leads to a gradient.
bool Columns::is_traced(Node* node, Use use) {
  auto& known = is_traced_[static_cast<size_t>(use)];
  if (const auto found = known.find(node); found != known.end()) return found->second;
  if (is_gradient(node)) return known[node] = true;
  const auto columns = columns_of(node, coordinates_.rows);
  if (!node->primitive() || !columns || sizes_of(node)[0] != coordinates_.rows ||
      !node->type.tensor()->device.is_cpu()) {
    return known[node] = false;
  }
  const auto leads_on = [&](Node* operand) {
    return (use == Use::Derivative || !operand->pinned) && is_traced(operand, use);
  };
  if (stops_gradient(node)) return known[node] = use == Use::Value && leads_on(node->operand(0));
  const Link& link = rows_.link(node);
  if (link.sort == Link::Sort::Formula || std::ranges::none_of(link.operands, leads_on)) {
    return known[node] = false;
  }
  // The derivative of one column of k * grad(u, x) needs only that column of the gradient.
  const bool splits = use == Use::Derivative && link.sort == Link::Sort::Elementwise &&
                      columns > 1 && !node->pinned;
  return known[node] = splits || read(node, link, 0);
}

bool Columns::has_forms(Node* node, Use use) {
  return is_gradient(node) || (is_traced(node, use) && columns_of(node, coordinates_.rows) == 1);
}

// A vector with an element for each row, or with one in all.
Node* Columns::column_node(Node* node, int64_t column) {
  const TensorType* type = node->type.tensor();
  if (!type) return node;
  const Size rows = type->numel() == 1 ? 1 : coordinates_.rows;
  const int64_t count = type->numel() == 1 ? 1 : columns_of(node, rows).value();
  if (count == 1) return algebra_.reshaped(node, {rows});
  return algebra_.call("select.int", {algebra_(algebra_.reshaped(node, {rows, count})), 1, column});
}

std::vector<Columns::Part> Columns::parts_of_gradient(const Part& whole) {
  const Request& request = *rows_.request_of(whole.node);
  Node* source = request.sources.at(whole.node->operand(1)->type.integer().value());
  const auto position = std::ranges::find(coordinates_.sources, source);
  const int first = coordinates_.starts[position - coordinates_.sources.begin()];
  const Operator op = along(whole.op, first + static_cast<int>(whole.column));
  std::vector<Part> parts;
  for (const auto [scale, summed] : request.summed) {
    Node* y = summed->current();
    if (rows_.dependence(y, source) == Dependence::None) continue;
    int64_t count = columns_of(y, coordinates_.rows).value();
    if (count > 1 && !is_traced(y, Use::Derivative)) {
      algebra_.builder.origin = y->origin;
      const Expr matrix = algebra_(algebra_.reshaped(y, {coordinates_.rows, count}));
      y = algebra_.call("sum.dim_IntList", {matrix, Ints{1}});
      count = 1;
    }
    for (int64_t i = 0; i < count; ++i) parts.push_back({y, i, scaled(op, scale)});
  }
  return parts;
}

std::vector<Columns::Part> Columns::parts_of(const Part& whole) {
  Node* node = whole.node;
  if (is_gradient(node)) return parts_of_gradient(whole);
  if (stops_gradient(node)) return {{node->operand(0), whole.column, whole.op, true}};
  std::vector<Part> parts;
  if (const Readings readings = read(node, rows_.link(node), whole.column)) {
    for (const Reading& x : *readings) {
      parts.push_back({x.operand, x.column, scaled(whole.op, x.factor)});
    }
    return parts;
  }
  // The same element-wise call, on one column of each operand.
  algebra_.builder.origin = node->origin;
  Nodes operands;
  for (size_t i = 0; i < node->operands().size(); ++i) {
    Node* operand = node->operand(i);
    const int64_t column = broadcast_column(operand, node, whole.column);
    const TensorType* type = operand->type.tensor();
    if (type && spans_rows(operand, node)) {
      operand = column_node(operand, column);
    } else if (type && type->rank() > 0) {
      const Expr flat = algebra_(algebra_.reshaped(operand, {type->numel()}));
      operand = algebra_.call("slice.Tensor", {flat, 0, column, column + 1});
    }
    operands.push_back(operand);
  }
  return {{algebra_.call(node->primitive(), operands), 0, whole.op}};
}

// Which tensors a derivative reads depends on the sources that it is taken along, and not on their
// columns.
std::set<Monomial> Columns::kinds_in(const Part& part) {
  std::set<Monomial> kinds;
  for (const auto& term : part.op) {
    Monomial sources = term.first;
    for (int& x : sources) x = static_cast<int>(coordinates_.source_of(x));
    const auto is_constant = [&](int source) {
      return rows_.dependence(part.node, coordinates_.sources[source]) == Dependence::None;
    };
    if (std::ranges::none_of(sources, is_constant)) kinds.insert(std::move(sources));
  }
  return kinds;
}

// Follows parts back to the tensors that are not traced. `root` is where they started.
std::vector<Columns::Part> Columns::trace(const Node* root, std::vector<Part> todo, Trail& trail) {
  std::vector<Part> ends;
  while (!todo.empty()) {
    if (++trail.steps > kMostParts) throw NotCovered("a sum has too many terms", root->origin);
    Part part = std::move(todo.back());
    todo.pop_back();
    for (const Monomial& kind : kinds_in(part)) {
      trail.visited.emplace(part.node, kind, part.is_detached);
    }
    const Use use = part.op.contains({}) ? Use::Value : Use::Derivative;
    const bool is_held = use == Use::Value && part.node->pinned && part.node != root;
    if (is_held || !is_traced(part.node, use)) {
      ends.push_back(std::move(part));
      continue;
    }
    for (Part& inner : parts_of(part)) {
      inner.is_detached |= part.is_detached;
      todo.push_back(std::move(inner));
    }
    if (!part.node->calls(Family::Concat) && !part.node->calls("select_scatter")) continue;
    for (Node* piece : rows_.link(part.node).operands) {
      const Part passed = {piece, 0, part.op, part.is_detached};
      if (trail.noted.emplace(piece, kinds_in(passed), part.is_detached).second)
        trail.pieces.push_back(passed);
    }
  }
  return ends;
}

// A column of cat(a, b) is a column of a, but eager gives what b was made from a gradient of zeros,
// and not None. So leaving b out is exact only if it reads nothing that the form doesn't.
void Columns::check_pieces(const Node* root, Trail& trail) {
  const auto read = trail.visited;
  const auto is_among = [&](const Part& part, const Trail::Visits& visits) {
    return std::ranges::all_of(kinds_in(part), [&](const Monomial& kind) {
      return visits.contains({part.node, kind, part.is_detached});
    });
  };
  while (!trail.pieces.empty()) {
    const Part piece = std::move(trail.pieces.back());
    trail.pieces.pop_back();
    if (is_among(piece, trail.visited)) continue;
    for (const Part& end : trace(root, {piece}, trail)) {
      const Node* owner = memory_owner(end.node);
      if (is_among(end, read) || owner->is_constant() || owner->calls(Family::Fill) ||
          owner->calls("empty_like") || owner->calls("empty.memory_format")) {
        continue;
      }
      throw NotCovered("only a part of a concatenation is read", root->origin);
    }
  }
}

Form Columns::form_of(Node* node, int64_t column, const Operator& op) {
  const Origin before = algebra_.builder.origin;
  Trail trail;
  const std::vector<Part> ends = trace(node, {{node, column, op}}, trail);
  if (!trail.pieces.empty()) check_pieces(node, trail);
  Form form;
  std::map<std::pair<const Node*, bool>, size_t> positions;
  for (const Part& part : ends) {
    if (part.node->is_call()) algebra_.builder.origin = part.node->origin;
    Node* base = column_node(part.node, part.column);
    const auto [entry, is_new] = positions.try_emplace({base, part.is_detached}, form.size());
    if (is_new) form.push_back({base, {}, part.is_detached});
    for (const auto& [monomial, coefficient] : part.op) {
      form[entry->second].op[monomial] += coefficient;
    }
  }
  algebra_.builder.origin = before;
  return form;
}

}  // namespace anf::taylor
