// Calls that read or add to the slices that a vector of indices names.
#include "kernels/ir/elementary.h"
#include "lower/loop/tensors.h"
#include "ops/shapes.h"

namespace anf::vm::loop {
namespace {

struct Slices {
  int64_t dim;
  const Node* indices;
  bool may_be_negative;
};

// As x[:, indices] has them.
std::optional<Slices> slices_subscripted(const Node* subscripts) {
  if (!subscripts->calls(Op::Tuple) || subscripts->operands().empty()) return std::nullopt;
  const int64_t dim = std::ssize(subscripts->operands()) - 1;
  for (const Node* earlier : subscripts->operands().first(dim)) {
    if (!earlier->type.is(Kind::None)) return std::nullopt;
  }
  return Slices{dim, subscripts->operands().back(), true};
}

std::optional<Slices> slices_named(const Node* call) {
  const TensorType* self = call->operand(0)->type.tensor();
  if (!self || !self->has_sizes() || !is_float_or_double(self->dtype)) return std::nullopt;
  std::optional<Slices> slices;
  if (call->calls("index.Tensor") || call->calls("index_put")) {
    slices = slices_subscripted(call->operand(1));
  } else if (const auto dim = wrap_dim(call->operand(1)->type, self->rank())) {
    slices = {*dim, call->operand(2), false};
  }
  const TensorType* indices = slices ? slices->indices->type.tensor() : nullptr;
  const bool is_vector = indices && indices->has_sizes() && indices->rank() == 1 &&
                         (indices->dtype == DType::Long || indices->dtype == DType::Int);
  return is_vector && slices->dim < self->rank() ? slices : std::nullopt;
}

// Calls `visit` on each indexed slice of `whole`, beside the matching slice of `parts`.
void each_slice(Values& values, const Slices& slices, const Array& whole, const Array& parts,
                const std::function<void(const Array& of_whole, const Array& of_parts)>& visit) {
  Frame& frame = values.frame();
  const Array indices = values.array(slices.indices);
  Shape sizes = whole.sizes;
  sizes[slices.dim] = indices.sizes[0];
  if (parts.sizes != sizes || parts.dtype != whole.dtype) throw NoCode("sizes that don't fit");
  frame.count_work(product_of(sizes));
  frame.builder.repeat(frame.value_of(indices.sizes[0]), [&](ir::Value i) {
    const ir::Value entry =
        ir::load({scalar_of(indices.dtype)}, {select_at(frame, indices, 0, i).data()});
    const ir::Value index = convert(entry, ir::Scalar::I64);
    if (!slices.may_be_negative) frame.builder.require(index.like(0) <= index, ir::kGivesUp);
    visit(select_at(frame, whole, slices.dim, index), select_at(frame, parts, slices.dim, i));
  });
}

// The operand that an index_add or an index_put adds as it is, or null.
const Node* addend_of(const Node* call) {
  const Value* option = call->operands().back()->type.constant();  // alpha, or accumulate
  if (!option || option->number() != 1) return nullptr;
  return call->operand(call->calls("index_add") ? 3 : 2);
}

}  // namespace

bool emit_indexing(Values& values, const Node* call) {
  const bool reads = call->calls("index.Tensor") || call->calls("index_select");
  const bool adds = (call->calls("index_add") || call->calls("index_put")) && addend_of(call);
  const std::optional<Slices> slices = reads || adds ? slices_named(call) : std::nullopt;
  if (!slices) return false;
  Frame& frame = values.frame();
  values.plain(slices->indices);
  const Array source = values.plain(reads ? call->operand(0) : addend_of(call));
  const std::optional<Array> start =
      reads ? std::nullopt : std::optional(values.array(call->operand(0)));
  Array out = values.output_for(call);
  if (start) {
    emit_copy(frame, *start, out);
    each_slice(values, *slices, out, source,
               [&](const Array& sum, const Array& term) { emit_add(frame, term, sum); });
  } else {
    each_slice(values, *slices, source, out,
               [&](const Array& from, const Array& to) { emit_copy(frame, from, to); });
  }
  out.present = both(source.present, start ? start->present : Presence());
  values.define(call, out);
  return true;
}

}  // namespace anf::vm::loop
