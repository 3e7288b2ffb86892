// Branches, loops and recursions on batches.
//
// If the samples agree on the path, the bodies are simply batched. Otherwise a body runs for all
// samples whenever any of them needs it, and a mask chooses whose results count. An idle sample is
// meanwhile given the values of a busy one, so it meets no NaN, error or endless loop of its own.
#include <algorithm>

#include "transforms/vmap/batcher.h"
#include "transforms/vmap/rule.h"

namespace anf::vmap {
namespace {

using Flags = std::vector<bool>;
using Values = std::vector<Batched>;

Flags flags_of(std::span<const Batched> values) {
  Flags flags;
  for (const Batched& value : values) flags.push_back(value.varies);
  return flags;
}

Values add_parameters(const Batcher& inner, const Graph* body, const Flags& varies) {
  Values parameters;
  for (const Node* parameter : body->parameters) {
    parameters.push_back(inner.add_parameter(parameter->type, varies[parameters.size()]));
  }
  return parameters;
}

Nodes pass_all(const Batcher& batcher, std::span<const Batched> values, const Flags& varies) {
  Nodes nodes;
  for (const Batched& value : values) nodes.push_back(batcher.passed(value, varies[nodes.size()]));
  return nodes;
}

// Makes a control call, whose results have these types for one sample.
Values make_call(const Batcher& outer, Op op, Nodes operands, const Nodes& arguments,
                 const std::vector<Type>& results, const Flags& varies) {
  std::vector<Type> types;
  for (const Type& type : results) {
    types.push_back(varies[types.size()] ? outer.packed_type(type) : type);
  }
  operands.insert(operands.end(), arguments.begin(), arguments.end());
  Node* made = outer.builder.call(op, std::move(operands), Type::tuple(std::move(types)));
  Values values;
  for (size_t i = 0; i < results.size(); ++i) {
    values.push_back(outer.received(outer.builder.item(made, i), results[i], varies[i]));
  }
  return values;
}

Node* finish(const Batcher& inner, Nodes results) {
  set_results(inner.builder.graph, std::move(results));
  return inner.builder.constant(inner.builder.graph);
}

// Which samples are busy.
class Mask {
 public:
  Mask(const Batcher& batcher, const Expr& is_busy) : batcher_(batcher), is_busy_(is_busy) {}

  // The busy samples' values from the first batch, and the others' from the second.
  Node* choose(Node* busy, Node* idle) const {
    const Expr batch = batcher_.expr(busy);
    Expr mask = with_rank(is_busy_, batch.rank() - 1);
    if (mask.device() != batch.device())
      mask = mask.call("_to_copy", {None{}, None{}, batch.device()});
    return where(mask, batch, batcher_.expr(idle)).node();
  }

  // The value, with the first busy sample's in the place of each idle one's.
  Batched without_idle(const Batched& value) const {
    if (!value.varies) return value;
    const Expr first = cast(is_busy_, DType::Byte).call("argmax", {0, true});
    const Expr copy = batcher_.expr(value.node).call("detach").call("index.Tensor", {List{first}});
    return {choose(value.node, copy.node()), value.type, true};
  }

 private:
  const Batcher& batcher_;
  Expr is_busy_;
};

Expr any_of(const Expr& mask) { return mask.call("any").call("_local_scalar_dense"); }

// An idle sample that drew numbers of its own would leave the busy one's path.
bool can_mask(const Node* call, std::span<const Batched> arguments) {
  const auto is_maskable = [](const Type& type) {
    const bool is_sized = type.tensor() && type.tensor()->has_sizes();
    return !can_vary(type) || ((is_sized || type.is_number()) && !type.maybe_zero());
  };
  const auto draws = [](const Node* inner) {
    return inner->primitive() && inner->primitive()->is_random;
  };
  return std::ranges::all_of(call->type.elements(), is_maskable) && !find_inside(call, draws) &&
         std::ranges::all_of(arguments,
                             [&](const Batched& x) { return !x.varies || is_maskable(x.type); });
}

// One side of a masked branch: the body's results if any sample takes it, and zeros if none does.
Values run_if_any(const Batcher& outer, const Expr& is_busy, Graph* body, Values arguments,
                  const std::vector<Type>& types, const Flags& varies) {
  Batcher busy = outer.nested(body->name);
  const Batcher idle = outer.nested("idle");
  Nodes blanks;
  for (const Type& type : types) {
    if (can_vary(type)) {
      const TensorType batch = *outer.packed_type(type).tensor();
      List sizes(batch.sizes.begin() + 1, batch.sizes.end());
      sizes.insert(sizes.begin(), idle.size());
      blanks.push_back(call("full", {sizes, 0, batch.dtype, None{}, batch.device}).node());
    } else if (type.is(Kind::Token)) {
      blanks.push_back(std::ranges::find(arguments, type, &Batched::type)->node);
    } else {
      blanks.push_back(idle.builder.constant(type.value() ? *type.value() : None{}));
    }
  }
  const Mask mask(busy, busy.expr(is_busy.node()));
  for (Batched& argument : arguments) argument = mask.without_idle(argument);
  Node* taken = finish(busy, pass_all(busy, busy.apply(body, arguments), varies));
  return make_call(outer, Op::Branch, {any_of(is_busy).node(), taken, finish(idle, blanks)}, {},
                   types, varies);
}

Values masked_branch(const Batcher& outer, const Node* call, const Batched& condition,
                     Values arguments) {
  const std::vector<Type>& types = call->type.elements();
  Flags varies;
  for (const Type& type : types) varies.push_back(can_vary(type));
  const Expr is_first = cast(outer.expr(condition.node), DType::Bool);
  const Values firsts = run_if_any(outer, is_first, bodies_of(call)[0], arguments, types, varies);
  if (const auto token = std::ranges::find(firsts, Type(Kind::Token), &Batched::type);
      token != firsts.end()) {
    *std::ranges::find(arguments, token->type, &Batched::type) = *token;
  }
  Values results =
      run_if_any(outer, is_first.call("logical_not"), bodies_of(call)[1], arguments, types, varies);
  const Mask mask(outer, is_first);
  for (size_t i = 0; i < types.size(); ++i) {
    if (varies[i]) results[i].node = mask.choose(firsts[i].node, results[i].node);
  }
  return results;
}

Values shared_choice(const Batcher& outer, const Node* call, Node* choice,
                     const Values& arguments) {
  const Flags given = flags_of(arguments);
  Flags varies(call->type.elements().size());
  std::vector<std::pair<std::unique_ptr<Batcher>, Values>> paths;
  for (Graph* body : bodies_of(call)) {
    auto inner = std::make_unique<Batcher>(body->module->add_graph(body->name), outer.size().node(),
                                           outer.level);
    Values results = inner->apply(body, add_parameters(*inner, body, given));
    for (size_t i = 0; i < results.size(); ++i) varies[i] = varies[i] || results[i].varies;
    paths.emplace_back(std::move(inner), std::move(results));
  }
  Nodes operands = {choice};
  for (const auto& [inner, results] : paths) {
    operands.push_back(finish(*inner, pass_all(*inner, results, varies)));
  }
  return make_call(outer, call->primitive()->op, std::move(operands),
                   pass_all(outer, arguments, given), call->type.elements(), varies);
}

// The busy samples have all made the same number of trips, so a carry such as the counter stays
// shared. Each sample ends with its own value of it, though, which one more carry keeps:
//
//   (any is busy, is busy, carries after the first..., the last values of the shared ones...)
Values masked_loop(const Batcher& outer, const Node* call, const Values& arguments,
                   const Flags& varies) {
  const std::vector<Type>& types = call->type.elements();
  const size_t carries = types.size();
  Batcher inner = outer.nested(bodies_of(call)[0]->name);
  std::vector<Type> all = {Kind::Bool};
  Flags all_vary = {false};
  Nodes initial = {any_of(outer.expr(outer.packed(arguments[0]))).node()};
  inner.add_parameter(Kind::Bool, false);
  const auto add_carry = [&](size_t i, bool is_batch) {
    all.push_back(types[i]);
    all_vary.push_back(is_batch);
    initial.push_back(outer.passed(arguments[i], is_batch));
    return inner.add_parameter(types[i], is_batch);
  };
  Values before;
  for (size_t i = 0; i < carries; ++i) before.push_back(add_carry(i, varies[i]));
  std::vector<size_t> kept;
  for (size_t i = 1; i < carries; ++i) {
    if (varies[i] || !can_vary(types[i])) continue;
    kept.push_back(i);
    before.push_back(add_carry(i, true));
  }

  const Mask mask(inner, inner.expr(before[0].node));
  Values given = {shared(inner.builder.constant(true))};
  for (size_t i = 1; i < arguments.size(); ++i) {
    given.push_back(mask.without_idle(i < carries ? before[i] : arguments[i]));
  }
  const Values after = inner.apply(bodies_of(call)[0], given);
  const Expr goes_on =
      inner.expr(before[0].node).call("logical_and", {inner.expr(inner.packed(after[0]))});
  Nodes next = {any_of(goes_on).node(), goes_on.node()};
  for (size_t i = 1; i < carries; ++i) {
    next.push_back(varies[i] ? mask.choose(inner.packed(after[i]), before[i].node) : after[i].node);
  }
  for (size_t n = 0; n < kept.size(); ++n) {
    next.push_back(mask.choose(inner.packed(after[kept[n]]), before[carries + n].node));
  }

  Values results = make_call(outer, Op::Loop, {finish(inner, next)}, initial, all, all_vary);
  results.erase(results.begin());
  for (size_t n = 0; n < kept.size(); ++n) results[kept[n]] = results[carries + n];
  results.resize(carries);
  return results;
}

// A carry that starts out shared may come to vary on any trip.
std::optional<Values> batch_loop(const Batcher& outer, const Node* call, const Values& arguments) {
  Graph* body = bodies_of(call)[0];
  for (Flags varies = flags_of(arguments);;) {
    if (varies[0] && !can_mask(call, arguments)) return std::nullopt;
    Batcher inner = outer.nested(body->name);
    const Values results = inner.apply(body, add_parameters(inner, body, varies));
    const Flags before = varies;
    for (size_t i = 0; i < results.size(); ++i) varies[i] = varies[i] || results[i].varies;
    if (varies != before) continue;
    if (varies[0]) return masked_loop(outer, call, arguments, varies);
    return make_call(outer, Op::Loop, {finish(inner, pass_all(inner, results, varies))},
                     pass_all(outer, arguments, varies), call->type.elements(), varies);
  }
}

// Every result is taken to vary, so a recursive call can be made before its body is finished.
Values batch_recursion(const Batcher& outer, const Node* call, const Values& arguments) {
  Graph* body = bodies_of(call)[0];
  const Flags given = flags_of(arguments);
  Flags varies;
  for (const Type& type : call->type.elements()) varies.push_back(can_vary(type));
  const auto [entry, is_new] = outer.level.recursions.try_emplace({body, given});
  if (is_new) {
    Batcher inner = outer.nested(body->name);
    entry->second = inner.builder.graph;
    finish(inner, pass_all(inner, inner.apply(body, add_parameters(inner, body, given)), varies));
  }
  return make_call(outer, Op::Invoke, {outer.builder.constant(entry->second)},
                   pass_all(outer, arguments, given), call->type.elements(), varies);
}

}  // namespace

std::optional<Batched> batch_control(Batcher& batcher, const Node* call,
                                     std::span<const Batched> operands) {
  const Values arguments(operands.begin() + static_cast<ptrdiff_t>(first_argument(call)) - 1,
                         operands.end());
  const auto is_list = [](const Batched& x) { return x.varies && holds(x.type, Kind::List); };
  if (batcher.level.lists == ListForm::ForEachSample &&
      (holds(call->type, Kind::List) || std::ranges::any_of(arguments, is_list))) {
    return std::nullopt;
  }
  std::optional<Values> results;
  if (call->calls(Op::Loop)) {
    results = batch_loop(batcher, call, arguments);
  } else if (call->calls(Op::Invoke)) {
    results = batch_recursion(batcher, call, arguments);
  } else if (!operands[0].varies) {
    results = shared_choice(batcher, call, operands[0].node, arguments);
  } else if (call->calls(Op::Branch) && can_mask(call, arguments)) {
    results = masked_branch(batcher, call, operands[0], arguments);
  }
  if (!results) return std::nullopt;
  return batcher.tuple(std::move(*results));
}

}  // namespace anf::vmap
