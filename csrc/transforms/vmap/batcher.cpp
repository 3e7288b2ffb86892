#include "transforms/vmap/batcher.h"

#include <algorithm>

#include "ir/clone.h"
#include "ops/infer.h"
#include "ops/marks.h"
#include "transforms/vmap/rule.h"

namespace anf::vmap {

bool can_vary(const Type& type) {
  if (type.is(Kind::Tuple)) return std::ranges::any_of(type.elements(), can_vary);
  if (type.is_number()) return !type.value();
  return type.is(Kind::Tensor) || type.is(Kind::List) || type.is(Kind::Any);
}

bool holds(const Type& type, Kind kind) {
  return type.is(kind) ||
         std::ranges::any_of(type.elements(), [&](const Type& part) { return holds(part, kind); });
}

DType dtype_for(const Type& number) {
  if (number.is(Kind::Bool)) return DType::Bool;
  if (number.is(Kind::Int)) return DType::Long;
  return number.is(Kind::Float) ? DType::Double : DType::ComplexDouble;
}

Batcher Batcher::nested(const std::string& name) const {
  return {builder.graph->module->add_graph(name), size_, level, builder.origin};
}

Batched Batcher::of(Node* original) const {
  const auto found = values_.find(original->current());
  return found == values_.end() ? shared(original->current()) : found->second;
}

bool Batcher::is_reached(const Node* call) const {
  // An effect that gives nothing is no value that varies, but its token must follow it.
  if (call->calls(Op::After) && effects_.contains(call->operand(1))) return true;
  return std::ranges::any_of(call->operands(), [&](Node* x) { return of(x).varies; });
}

Type Batcher::packed_type(const Type& sample) const {
  const Size count = size_->type.size();
  if (sample.is_number() && can_vary(sample)) {
    return TensorType::dense(dtype_for(sample), c10::kCPU, {count});
  }
  if (!sample.is(Kind::Tuple)) return batch_type(sample, count);
  std::vector<Type> parts = sample.elements();
  for (Type& part : parts) part = packed_type(part);
  return Type::tuple(std::move(parts));
}

Node* Batcher::packed(const Batched& value) const {
  const Type& type = value.type;
  if (type.is(Kind::Any)) throw Unsupported("vmap over a value of unknown type", builder.origin);
  if (type.is(Kind::Tuple)) {
    Nodes parts;
    for (size_t i = 0; i < type.elements().size(); ++i) {
      Batched part = item(value, i);
      parts.push_back(can_vary(type.elements()[i]) ? packed(part) : part.node);
    }
    return builder.tuple(std::move(parts));
  }
  if (value.varies || value.node->type.is(Kind::Zero)) return value.node;
  const Expr one = expr(value.node);
  if (type.is_number()) {
    return call("full", {List{size()}, one, dtype_for(type), None{}, Device(c10::kCPU)}).node();
  }
  if (type.tensor()) {
    std::vector<Expr> sizes = one.sizes();
    sizes.insert(sizes.begin(), size());
    return expand(one, sizes).node();
  }
  if (!type.is(Kind::List)) return value.node;
  if (level.lists == ListForm::ForEachSample) {
    throw Unsupported("vmap over a list that only some paths change", builder.origin);
  }
  if (!value.node->calls(Op::ListAdd) && !value.node->calls(Op::Closure)) throw ListsDiffer();
  Nodes operands;
  for (Node* operand : value.node->operands()) operands.push_back(as_entry(shared(operand)));
  return builder.call(value.node->primitive(), std::move(operands));
}

Batched Batcher::unpacked(Node* node, const Type& sample) const {
  if (!can_vary(sample) || node->type.is(Kind::Zero)) return shared(node);
  if (!sample.is(Kind::Tuple)) return {node, sample, true};
  std::vector<Batched> parts;
  for (const Type& part : sample.elements()) {
    parts.push_back(unpacked(builder.item(node, parts.size()), part));
  }
  return tuple(std::move(parts));
}

Node* Batcher::passed(const Batched& value, bool varies) const {
  return varies ? packed(value) : value.node;
}

Batched Batcher::received(Node* node, const Type& sample, bool varies) const {
  return varies ? unpacked(node, sample) : shared(node);
}

Batched Batcher::add_parameter(const Type& sample, bool varies) const {
  Node* parameter = builder.graph->add_parameter("", varies ? packed_type(sample) : sample);
  return received(parameter, sample, varies);
}

Batched Batcher::item(const Batched& tuple, size_t index) const {
  return tuple.varies ? tuple.parts.at(index) : shared(builder.item(tuple.node, index));
}

Batched Batcher::tuple(std::vector<Batched> parts) const {
  Nodes nodes;
  std::vector<Type> types;
  for (const Batched& part : parts) {
    nodes.push_back(part.node);
    types.push_back(part.type);
  }
  if (std::ranges::none_of(parts, &Batched::varies)) return shared(builder.tuple(std::move(nodes)));
  return {nullptr, Type::tuple(std::move(types)), true, std::move(parts)};
}

std::vector<Batched> Batcher::apply(Graph* body, std::span<const Batched> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) set(body->parameters.at(i), arguments[i]);
  const Manager manager(body);
  for (const Node* call : manager.calls(body)) {
    builder.origin = call->origin;
    if (is_reached(call)) {
      set(call, transform(call));
      continue;
    }
    Nodes inputs = call->inputs;
    for (Node*& input : inputs) input = of(input).node;
    set(call, shared(copy_call(call, builder.graph, std::move(inputs))));
  }
  builder.origin.order = INT64_MAX;
  const Batched output = of(body->output);
  std::vector<Batched> results;
  for (size_t i = 0; i < body->output->current()->type.elements().size(); ++i) {
    results.push_back(item(output, i));
  }
  return results;
}

Batched Batcher::transform(const Node* call) {
  if (!call->primitive()) throw Unsupported("vmap over this call", call->origin);
  std::vector<Batched> operands;
  for (Node* operand : call->operands()) operands.push_back(of(operand));
  std::optional<Batched> result;
  if (is_control(call)) {
    result = batch_control(*this, call, operands);
  } else if (call->calls(Op::Aten) || call->calls(Op::Number)) {
    result = batch_operator(*this, call, operands);
  } else {
    result = through_structure(call, operands);
  }
  return result ? *result : for_each_sample(*this, call, operands);
}

std::optional<Batched> Batcher::through_structure(const Node* call,
                                                  std::span<const Batched> operands) {
  const Batched& first = operands[0];
  // The same call, on batches of the operands at these positions.
  const auto on_batches = [&](std::initializer_list<size_t> positions) -> std::optional<Batched> {
    Nodes nodes;
    for (const Batched& operand : operands) {
      const bool is_listed = std::ranges::count(positions, nodes.size()) > 0;
      if (operand.varies && !is_listed) return std::nullopt;
      nodes.push_back(passed(operand, is_listed));
    }
    return unpacked(builder.call(call->primitive(), std::move(nodes)), call->type);
  };
  const auto is_list = [](const Batched& x) { return x.varies && holds(x.type, Kind::List); };
  const bool reads_lists = holds(call->type, Kind::List) || std::ranges::any_of(operands, is_list);
  const bool must_loop = reads_lists && level.lists == ListForm::ForEachSample;

  switch (call->primitive()->op) {
    case Op::Tuple:
      return tuple({operands.begin(), operands.end()});
    case Op::GetItem:
      if (const auto index = operands[1].type.integer()) {
        return item(first, *index < 0 ? *index + first.parts.size() : *index);
      }
      return on_batches({0});
    case Op::After: {
      if (const auto effect = effects_.find(call->operand(1)); effect != effects_.end()) {
        return shared(builder.call(Op::After, {first.node, effect->second}));
      }
      if (operands[1].varies) return unpacked(packed(first), call->type);
      return on_batches({0});
    }
    case Op::WithRule:
      return through_rule(call, operands);
    case Op::Size: {
      const int64_t dim = expr(call->operand(0)).wrap(expr(call->operand(1)).integer());
      return shared(expr(first.node).size(dim + 1).node());
    }
    case Op::Present:
      return shared(builder.call(Op::Present, {packed(first), operands[1].node}));
    case Op::Stop:
      return on_batches({0});
    case Op::Attach:
    case Op::Materialize:
    case Op::Accumulate:
      return must_loop ? std::nullopt : on_batches({0, 1});
    case Op::Switch:
      return must_loop ? std::nullopt : on_batches({1, 2});
    case Op::Place:
      return must_loop ? std::nullopt : on_batches({1});
    default:
      return must_loop ? std::nullopt : through_list(call, operands);
  }
}

// A number in a list of batches is shared, as a trip's counter is.
Node* Batcher::as_entry(const Batched& value) const {
  if (value.type.is_number() && value.varies) throw ListsDiffer();
  if (!value.type.is(Kind::Tuple)) return value.type.is_number() ? value.node : packed(value);
  Nodes parts;
  for (size_t i = 0; i < value.type.elements().size(); ++i)
    parts.push_back(as_entry(item(value, i)));
  return builder.tuple(std::move(parts));
}

Batched Batcher::from_entry(Node* node, const Type& sample) const {
  if (!sample.is(Kind::Tuple)) return received(node, sample, !sample.is_number());
  std::vector<Batched> parts;
  for (const Type& part : sample.elements()) {
    parts.push_back(from_entry(builder.item(node, parts.size()), part));
  }
  return tuple(std::move(parts));
}

std::optional<Batched> Batcher::through_list(const Node* call,
                                             std::span<const Batched> operands) const {
  constexpr std::array kListOps = {Op::Closure, Op::EnvSet,   Op::EnvGet,    Op::ListAdd,
                                   Op::ListGet, Op::ListSize, Op::ListStack, Op::ListUnbind};
  if (std::ranges::count(kListOps, call->primitive()->op) == 0) return std::nullopt;
  Nodes nodes;
  for (const Batched& operand : operands) nodes.push_back(as_entry(operand));
  if (call->calls(Op::ListStack) || call->calls(Op::ListUnbind)) {
    const int64_t dim = expr(nodes[1]).integer();
    nodes[1] = builder.constant(dim < 0 ? dim : dim + 1);
  }
  if (call->calls(Op::ListStack)) {
    Nodes sizes = builder.items(nodes[2]);
    sizes.insert(sizes.begin(), size_);
    nodes[2] = builder.tuple(std::move(sizes));
  }
  const Type declared = batch_type(call->declared, size_->type.size());
  return from_entry(builder.call(call->primitive(), std::move(nodes), declared), call->type);
}

// The rule's graph takes (saved..., values..., douts...), and gives the inputs' gradients. That of
// a shared input is the sum of the samples'.
Batched Batcher::through_rule(const Node* call, std::span<const Batched> operands) const {
  Graph* rule = call->operand(0)->as_graph();
  const auto parts_of = [&](const Batched& tuple) {
    std::vector<Batched> parts;
    for (size_t i = 0; i < tuple.type.elements().size(); ++i) parts.push_back(item(tuple, i));
    return parts;
  };
  const std::vector<Batched> inputs = parts_of(operands[2]), saved = parts_of(operands[3]);
  Batcher inner = nested(rule->name);
  std::vector<Batched> parameters;
  for (size_t i = 0; i < rule->parameters.size(); ++i) {
    const bool varies = i >= saved.size() || saved[i].varies;
    parameters.push_back(inner.add_parameter(rule->parameters[i]->type, varies));
  }
  inner.size_ = inner.expr(parameters.back().node).size(0).node();  // A rule captures nothing.
  Nodes gradients, given, kept;
  for (const Batched& gradient : inner.apply(rule, parameters)) {
    const Batched& input = inputs.at(gradients.size());
    const Expr batch = inner.expr(inner.packed(gradient));
    gradients.push_back((input.varies || !batch.is_tensor() ? batch : sum(batch, {0})).node());
    given.push_back(passed(input, input.varies));
  }
  set_results(inner.builder.graph, std::move(gradients));
  for (const Batched& value : saved) kept.push_back(passed(value, value.varies));
  return unpacked(
      builder.call(Op::WithRule, {builder.constant(inner.builder.graph), packed(operands[1]),
                                  builder.tuple(std::move(given)), builder.tuple(std::move(kept))}),
      call->type);
}

}  // namespace anf::vmap
