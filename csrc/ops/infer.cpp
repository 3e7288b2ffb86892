#include "ops/infer.h"

#include <algorithm>

#include "ops/host.h"
#include "ops/marks.h"
#include "ops/number.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace anf {
namespace {

// Looks into lists, since a zero among the tensors of `cat` absorbs as any other does.
template <typename Predicate>
bool any_operand(Types operands, Predicate predicate) {
  return std::ranges::any_of(operands, [&](const Type& type) {
    return predicate(type) ||
           (type.is(Kind::Tuple) && std::ranges::any_of(type.elements(), predicate));
  });
}

// Fills the gaps in what was inferred from what the front end saw, or from the names that
// opt/name_sizes.cpp gave. A constant of the front end's holds under its guards.
Type refine(const Type& inferred, const Type& declared) {
  if (inferred.is(Kind::Any)) return declared;
  if (inferred.is(Kind::Tuple) && inferred.elements().size() == declared.elements().size()) {
    std::vector<Type> elements = inferred.elements();
    for (size_t i = 0; i < elements.size(); ++i) {
      elements[i] = refine(elements[i], declared.elements()[i]);
    }
    return Type::tuple(std::move(elements));
  }
  const TensorType* mine = inferred.tensor();
  const TensorType* seen = declared.tensor();
  if (!mine || !seen || mine->is_static() || mine->rank() != seen->rank()) return inferred;
  Shape sizes = mine->sizes;
  for (size_t d = 0; d < sizes.size(); ++d) {
    const bool is_better = sizes[d].is_symbolic() && seen->sizes[d].constant();
    if (sizes[d].is_unknown() || is_better) sizes[d] = seen->sizes[d];
  }
  if (mine->strides && sizes == mine->sizes) return inferred;
  if (sizes == seen->sizes && !seen->is_static() && seen->strides) {
    return TensorType::dense(mine->dtype, mine->device, std::move(sizes), *seen->strides);
  }
  return TensorType::dense(mine->dtype, mine->device, std::move(sizes));
}

// A slice by run-time bounds has its operand's strides, whoever has supplied its length.
Type refine_slice(const Type& inferred, const Type& declared, Types operands) {
  Type refined = refine(inferred, declared);
  const TensorType* self = operands[0].tensor();
  if (!self || !inferred.tensor() || inferred.tensor()->has_sizes() ||
      !refined.tensor()->has_sizes() || operands[4].integer() != 1) {
    return refined;
  }
  TensorType type = *refined.tensor();
  if (self->strides) type.strides = self->strides;
  return type;
}

// For what takes no sizes from a front end.
Type with_names(const Type& inferred, const Type& declared) {
  const TensorType* named = declared.tensor();
  const bool has_names = named && std::ranges::any_of(named->sizes, &Size::is_symbolic);
  return has_names && inferred.tensor() && !inferred.maybe_zero() ? refine(inferred, declared)
                                                                  : inferred;
}

Type infer_aten(const Primitive& primitive, Types operands, Host* host) {
  if (primitive.results == 0) return Kind::None;
  const Primitive& run = primitive.in_place ? *primitive.in_place : primitive;
  if (run.writes && primitive.results == 1 && run.arguments[0].is_written) return operands[0];
  if (auto type = infer_pointwise(primitive, operands)) return *type;
  if (auto type = infer_shape(primitive, operands)) return *type;
  if (auto views = infer_views(primitive, operands)) {
    if (primitive.traits.family != Family::Split) return views->front().type;
    std::vector<Type> pieces;
    for (View& view : *views) pieces.emplace_back(std::move(view.type));
    return Type::tuple(std::move(pieces));
  }
  const auto is_unknown = [](const Type& type) { return type.is(Kind::Any); };
  if (!host || any_operand(operands, is_unknown)) return Kind::Any;
  if (auto type = infer_from_example(primitive, operands, *host)) return *type;
  Type result = host->infer(run, operands);
  if (result.is(Kind::Any)) result = infer_rank(run, operands, *host);
  if (!primitive.in_place || result.is(Kind::Any)) return result;

  std::vector<Type> results = run.results == 1 ? std::vector{result} : result.elements();
  std::vector<Type> written;
  for (size_t i = 0; i < run.arguments.size(); ++i) {
    if (run.arguments[i].is_written) written.push_back(operands[i]);
  }
  results.resize(primitive.results - written.size());
  results.insert(results.end(), written.begin(), written.end());
  return results.size() == 1 ? results[0] : Type::tuple(std::move(results));
}

Type infer_size(const Type& self, const Type& dim) {
  const TensorType* tensor = self.tensor();
  const auto d = tensor ? wrap_dim(dim, tensor->rank()) : std::nullopt;
  return d ? Type::of_size(tensor->sizes[*d]) : Kind::Int;
}

Type infer_element(const Type& tuple, const Type& index) {
  if (tuple.is(Kind::Zero)) return tuple;
  if (!tuple.is(Kind::Tuple)) return Kind::Any;
  Type result = Kind::Never;
  if (const auto i = wrap_dim(index, std::ssize(tuple.elements()))) {
    result = tuple.elements()[*i];
  } else {
    for (const Type& element : tuple.elements()) result = result.join(element);
  }
  return tuple.maybe_zero() ? result.or_zero() : result;
}

bool is_gradient(const Type& tuple) {
  return std::ranges::all_of(tuple.elements(), &Type::maybe_zero);
}

Type infer_sum(const Type& a, const Type& b) {
  if (a.is(Kind::Zero) || b.is(Kind::Zero)) return a.is(Kind::Zero) ? b : a;
  static const Primitive* add = primitive("add.Tensor");
  const std::vector both = {a.not_zero(), b.not_zero()};
  Type sum = both[0].join(both[1]);
  if (a.tensor() && b.tensor()) sum = infer_pointwise(*add, both).value_or(sum);
  return a.maybe_zero() && b.maybe_zero() ? sum.or_zero() : sum;
}

Type infer_absorbing(const Primitive& primitive, Types operands, const Type& declared, Host* host) {
  if (any_operand(operands, [](const Type& type) { return type.is(Kind::Zero); }))
    return Kind::Zero;
  Type result = declared;
  if (primitive.op == Op::Aten) {
    static const Primitive* slice = anf::primitive("slice.Tensor");
    const Type inferred = infer_aten(primitive, operands.first(primitive.arguments.size()), host);
    result = &primitive == slice ? refine_slice(inferred, declared, operands)
                                 : refine(inferred, declared);
  } else if (primitive.op == Op::Number) {
    result = infer_number(number_function(primitive.name), operands);
  } else if (primitive.op == Op::Size) {
    result = infer_size(operands[0], operands[1]);
  } else if (primitive.op == Op::ListUnbind) {
    result = Kind::List;
  } else if (const auto sizes =
                 primitive.op == Op::ListStack ? sizes_in(operands[2]) : std::nullopt;
             sizes && declared.tensor()) {
    // A list that starts empty may be zero by its type, but no empty list is stacked.
    result = TensorType::dense(declared.tensor()->dtype, declared.tensor()->device, *sizes);
    return declared.maybe_zero() ? result.or_zero() : with_names(result, declared);
  }
  // A known size needs no tensor, even one that may be absent.
  const bool may_absorb = !result.value() && any_operand(operands, std::mem_fn(&Type::maybe_zero));
  return may_absorb ? result.or_zero() : result;
}

}  // namespace

std::vector<Type> types_of(NodeSpan nodes) {
  std::vector<Type> types;
  types.reserve(nodes.size());
  for (Node* node : nodes) types.push_back(node->current()->type);
  return types;
}

Type infer(const Primitive& primitive, Types x, const Type& declared, Host* host) {
  if (std::ranges::any_of(x, [](const Type& type) { return type.is(Kind::Never); })) {
    return Kind::Never;
  }
  if (absorbs_zero(primitive)) return infer_absorbing(primitive, x, declared, host);
  switch (primitive.op) {
    case Op::Tuple:
      return Type::tuple({x.begin(), x.end()});
    case Op::GetItem:
      return with_names(infer_element(x[0], x[1]), declared);
    case Op::Bind:
      return Kind::Token;
    case Op::Switch: {
      const auto known = x[0].constant() ? x[0].constant()->number() : std::nullopt;
      const Type chosen = known ? x[*known != 0 ? 1 : 2] : x[1].join(x[2]);
      return x[0].maybe_zero() ? chosen.or_zero() : chosen;
    }
    case Op::Place:
      return Type::tuple(std::vector<Type>(x[2].integer().value_or(0), x[1].or_zero()));
    case Op::After:
    case Op::Attach:
    case Op::Stop:
      return x[0];
    case Op::ListAdd:
      return std::ranges::count(x.subspan(2), Kind::Zero, &Type::kind) + 2 == std::ssize(x)
                 ? x[0]
                 : Kind::List;
    case Op::ListGet:
      return x[0].is(Kind::Zero) && is_gradient(declared)
                 ? Type::tuple(std::vector<Type>(declared.elements().size(), Kind::Zero))
                 : declared;
    case Op::ListSize:
      return x[0].is(Kind::Zero) ? Type::of(0) : Kind::Int;
    case Op::Present: {
      const Type element = infer_element(x[0], x[1]);
      if (element.is(Kind::Zero)) return Type::of(false);
      return element.maybe_zero() ? Kind::Bool : Type::of(true);
    }
    case Op::Exit:
      return Kind::None;
    case Op::WithRule:
      return x[1];
    case Op::Closure:
      return Kind::List;
    case Op::EnvSet:
      return x[2].is(Kind::Zero) ? x[0] : Kind::List;
    case Op::EnvGet:
      return x[0].is(Kind::Zero) && declared.maybe_zero() ? x[0] : declared;
    case Op::Accumulate:
      return infer_sum(x[0], x[1]);
    case Op::Materialize:
      return x[0].maybe_zero() ? x[0].not_zero().join(x[1]) : x[0];
    case Op::Grad:
      return gradient_types(x[1]);
    case Op::Jvp:
      return gradient_types(x[0]);
    case Op::SampleOf:
      return sample_type(x[0]);
    case Op::BatchOf:
      return batch_type(x[0], x[1].size());
    default:
      return declared;
  }
}

Type infer(const Node* call) {
  return infer(*call->primitive(), types_of(call->operands()), call->declared,
               call->graph->module->host().get());
}

Type gradient_types(const Type& tuple) {
  std::vector<Type> parts;
  for (const Type& element : tuple.elements()) parts.push_back(element.sensitivity());
  return Type::tuple(std::move(parts));
}

NodeSpan arguments_of(const Node* call) {
  const bool has_token = call->primitive() && call->primitive()->has_effect;
  return call->operands().first(call->operands().size() - (has_token ? 1 : 0));
}

}  // namespace anf
