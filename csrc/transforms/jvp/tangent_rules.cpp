#include "transforms/jvp/tangent_rules.h"

#include <algorithm>
#include <set>

#include "ops/infer.h"
#include "transforms/k/k_transform.h"
#include "transforms/rules/matrices.h"

namespace anf {
namespace {

[[noreturn]] void refuse(const Node* call) {
  const std::string what = call->calls(Op::WithRule) ? "a hook or a custom backward"
                           : call->calls(Op::Aten)   ? "the operator " + call->primitive()->name
                                                     : "a gradient that has no rule";
  throw Unsupported("a tangent through " + what, call->origin);
}

// The same call, with tangents in the place of the operands at these positions.
Node* on_tangents(const Builder& builder, const Node* call, NodeSpan tangents,
                  std::initializer_list<size_t> positions, const Type& declared = {}) {
  Nodes operands(call->operands().begin(), call->operands().end());
  for (const size_t i : positions) operands[i] = tangents[i];
  return builder.call(call->primitive(), std::move(operands), declared);
}

// The IR's own primitives only move values about, and move their tangents in the same way.
Node* through_structure(const Builder& builder, const Node* call, NodeSpan tangents) {
  const Type& type = call->type;
  switch (call->primitive()->op) {
    case Op::SampleOf:
      return on_tangents(builder, call, tangents, {0});
    case Op::Tuple:
      return builder.tuple({tangents.begin(), tangents.end()});
    case Op::After:
    case Op::Materialize:
      return tangents[0];
    case Op::Attach:
      return tangents[1];
    case Op::Accumulate:
      return accumulate({builder, tangents[0]}, {builder, tangents[1]}).node();
    case Op::GetItem:
    case Op::Stop:
    case Op::ListUnbind:
      return on_tangents(builder, call, tangents, {0});
    case Op::ListStack:
    case Op::EnvGet:
      return on_tangents(builder, call, tangents, {0}, type.sensitivity());
    case Op::ListGet:
      return on_tangents(builder, call, tangents, {0}, gradient_types(type));
    case Op::Place:
      return on_tangents(builder, call, tangents, {1});
    case Op::Switch:
      return on_tangents(builder, call, tangents, {1, 2});
    case Op::EnvSet:
      return on_tangents(builder, call, tangents, {0, 2});
    case Op::ListAdd: {
      Nodes operands(tangents.begin(), tangents.end());
      operands[1] = call->operand(1);
      return builder.call(Op::ListAdd, std::move(operands));
    }
    case Op::Closure: {
      Nodes operands = {builder.zero(), builder.constant(0)};
      operands.insert(operands.end(), tangents.begin(), tangents.end());
      return builder.call(Op::ListAdd, std::move(operands));
    }
    default:
      refuse(call);
  }
}

bool is_linear_in_first(const Primitive& primitive) {
  static const std::set<std::string_view> others = {
      "expand", "slice.Tensor", "select.int", "diagonal", "unfold", "clone",       "_to_copy",
      "neg",    "flip",         "roll",       "cumsum",   "tril",   "sum_to_size", "triu"};
  using enum Family;
  constexpr std::array kFamilies = {Rearrange, Reshape, Split, Sum, Mean, Gather, Embed};
  return std::ranges::count(kFamilies, primitive.traits.family) > 0 ||
         others.contains(primitive.name);
}

// These are linear in all of their floating operands together. Where an index is repeated, the
// write that wins brings its own tangent, though reverse mode gives each of them a gradient.
bool is_linear_in_all(const Primitive& primitive) {
  static const std::set<std::string_view> names = {
      "copy",        "slice_scatter", "select_scatter", "diagonal_scatter",
      "scatter.src", "index_copy",    "index_put",      "put"};
  return primitive.traits.family == Family::Concat || names.contains(primitive.name);
}

// The tangent of a tensor or of a list of them, with real zeros where it is absent.
Expr with_zeros(const Expr& tangent, const Expr& primal) {
  if (primal.is_tensor()) return materialize(tangent, primal);
  List parts;
  for (size_t i = 0; i < primal.length(); ++i)
    parts.emplace_back(with_zeros(tangent[i], primal[i]));
  return Operand(parts).in(primal.builder());
}

Node* through_linear(const Builder& builder, const Node* call, NodeSpan tangents) {
  Nodes operands(call->operands().begin(), call->operands().end());
  for (size_t i = 0; i < operands.size(); ++i) {
    const Argument& argument = call->primitive()->arguments[i];
    if (!argument.is_tensor || argument.name == "index" || argument.name == "indices") continue;
    operands[i] = with_zeros({builder, tangents[i]}, {builder, call->operand(i)}).node();
  }
  return builder.call(call->primitive(), std::move(operands));
}

// PyTorch takes the tangent of a symmetric matrix as it is, where the transpose of its gradient
// would make that symmetric first.
Expr cholesky_tangent(const Expr& factor, const Expr& da, bool is_upper) {
  using namespace rules::matrix;
  const Expr l = is_upper ? adjoint(factor) : factor;
  const Expr half = left_divide(l, Triangle::Lower, is_upper ? adjoint(da) : da);
  const Expr inner = right_divide(half, adjoint(l), Triangle::Upper);
  const Expr dl = product(l, lower(inner) - inner * identity(l) / 2);
  return is_upper ? adjoint(dl) : dl;
}

Node* eigh_tangent(const Builder& builder, Node* call, const Expr& da) {
  using namespace rules::matrix;
  const Expr out(builder, call);
  const bool has_vectors = Expr(builder, call->operand(2)).boolean();
  const Expr a(builder, call->operand(0));
  const Expr v = (has_vectors ? out : a.call("_linalg_eigh", {Expr(builder, call->operand(1))}))[1];
  const Expr inner = product(adjoint(v), da, v);
  const Expr values = diagonal(inner);
  const Expr is_diagonal = ne(identity(v), 0);
  const Expr gaps = where(is_diagonal, 1, as_row(out[0]) - as_column(out[0]));
  const Expr vectors = product(v, where(is_diagonal, 0, inner / gaps));
  return builder.tuple({(values.is_complex() ? values.call("real") : values).node(),
                        has_vectors ? vectors.node() : builder.zero()});
}

// The calls that `ends` are computed from and that are newer than `since`, oldest first.
Nodes calls_since(const Node* since, Nodes ends) {
  NodeSet seen;
  Nodes calls;
  while (!ends.empty()) {
    Node* node = ends.back()->current();
    ends.pop_back();
    if (!node->is_call() || node->id <= since->id || !seen.insert(node).second) continue;
    calls.push_back(node);
    ends.insert(ends.end(), node->inputs.begin(), node->inputs.end());
  }
  std::ranges::sort(calls, {}, &Node::id);
  return calls;
}

Node* by_transposing(const Builder& builder, Node* call, NodeSpan tangents,
                     const std::vector<bool>& needs) {
  const Registry& registry = Registry::instance();
  const bool is_tuple = call->type.is(Kind::Tuple);
  const Nodes results = is_tuple ? builder.items(call) : Nodes{call};
  // Only the sizes of these douts are read, since the rule is linear in them.
  Nodes douts;
  for (Node* result : results) {
    const bool moves = result->type.tensor() && (!is_tuple || registry.carries(result, 0));
    douts.push_back(moves ? zeros_like({builder, result}).node() : builder.zero());
  }
  const Node* start = builder.graph->module->add_hole();
  const Nodes gradients = registry.bprop(builder, *call->primitive(), arguments_of(call), call,
                                         is_tuple ? builder.tuple(douts) : douts[0], needs);
  std::vector<Seed> seeds;
  for (size_t i = 0; i < needs.size(); ++i) {
    if (needs[i] && gradients[i]->is_call()) seeds.push_back({gradients[i], tangents[i]});
  }
  Nodes moving = douts;
  std::erase_if(moving, std::mem_fn(&Node::is_constant));
  const Nodes rule = calls_since(start, gradients);
  const Nodes found = KTransform().pull_back(builder, rule, seeds, moving);
  const auto lacks_rule = [](const Node* made) {
    return made->calls(Op::Callback) || made->calls(Op::Fail);
  };
  if (std::ranges::any_of(rule, lacks_rule) ||
      std::ranges::any_of(calls_since(start, found), lacks_rule)) {
    refuse(call);
  }
  // Where the result is flat, as floor's is, PyTorch gives it a tangent of zeros.
  for (size_t next = 0; Node*& dout : douts) {
    if (dout->is_constant()) continue;
    if (Node* tangent = found[next++]; !is_absent(tangent)) dout = tangent;
  }
  return is_tuple ? builder.tuple(std::move(douts)) : douts[0];
}

}  // namespace

bool is_absent(const Node* tangent) {
  return tangent->type.is(Kind::Zero) ||
         (tangent->calls(Op::Tuple) && std::ranges::all_of(tangent->operands(), is_absent));
}

Node* tangent_of(const Builder& builder, Node* call, NodeSpan tangents) {
  if (!call->type.can_have_gradient()) return builder.zero();
  if (!call->calls(Op::Aten)) return through_structure(builder, call, tangents);
  const Primitive& op = *call->primitive();
  if (op.label == "no_grad") return on_tangents(builder, call, tangents, {0});
  std::vector<bool> needs(op.arguments.size());
  for (size_t i = 0; i < needs.size(); ++i) {
    needs[i] = !is_absent(tangents[i]) && Registry::instance().carries(call, i);
  }
  if (std::ranges::count(needs, true) == 0) return builder.zero();
  if (is_linear_in_first(op)) return on_tangents(builder, call, tangents, {0}, call->declared);
  if (is_linear_in_all(op)) return through_linear(builder, call, tangents);

  const Expr first(builder, tangents[0]);
  if (op.name == "_linalg_eigh") return eigh_tangent(builder, call, first);
  if (op.name == "linalg_cholesky_ex") {
    const bool is_upper = Expr(builder, call->operand(1)).boolean();
    const Expr tangent = cholesky_tangent(Expr(builder, call)[0], first, is_upper);
    return builder.tuple({tangent.node(), builder.zero()});
  }
  return by_transposing(builder, call, tangents, needs);
}

}  // namespace anf
