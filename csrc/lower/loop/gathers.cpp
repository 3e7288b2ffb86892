// Calls that read or write single elements, at the places that tensors of indices name.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/ir/elementary.h"
#include "lower/loop/tensors.h"
#include "lower/loop/walk.h"
#include "ops/shapes.h"
#include "ops/updates.h"

namespace anf::vm::loop {
namespace {

// A call's indices. With the arrays that are read or written beside them, they broadcast to
// `shape`.
struct Picks {
  Shape shape;
  std::vector<Array> indices;
  std::vector<int64_t> dims;  // Which each of them indexes.
  bool may_be_negative = false;
  // How the indexed tensor lies under `shape`, with every index at 0.
  std::function<Array(const Array&)> origin_of;
};

bool holds_indices(const Node* node) {
  const TensorType* type = node->type.tensor();
  return type && type->has_sizes() && (type->dtype == DType::Long || type->dtype == DType::Int);
}

bool covers(const Shape& sizes, const Shape& part, int64_t ignored = -1) {
  if (sizes.size() != part.size()) return false;
  for (int64_t d = 0; d < std::ssize(sizes); ++d) {
    if (d != ignored && !sizes[d].is_at_least(part[d])) return false;
  }
  return true;
}

auto first_slice(Frame& frame, int64_t dim) {
  return [&frame, dim](const Array& whole) { return slice_of(frame, whole, dim, 0, 1); };
}

// Of gather and scatter. Here and below, `options` are an operator's operands after the first.
std::optional<Picks> picks_along(Values& values, NodeSpan options, const Shape& sizes) {
  const auto dim = wrap_dim(options[0]->type, std::ssize(sizes));
  if (!dim || sizes.empty() || !holds_indices(options[1])) return std::nullopt;
  const Array index = values.plain(options[1]);
  if (!covers(sizes, index.sizes, *dim)) return std::nullopt;
  return Picks{index.sizes, {index}, {*dim}, false, first_slice(values.frame(), *dim)};
}

// Of index_add.
std::optional<Picks> picks_of_slices(Values& values, NodeSpan options, const Shape& sizes) {
  const auto dim = wrap_dim(options[0]->type, std::ssize(sizes));
  if (!dim || sizes.empty() || !holds_indices(options[1])) return std::nullopt;
  Array index = values.plain(options[1]);
  if (index.rank() != 1) return std::nullopt;
  Shape shape = sizes;
  shape[*dim] = index.sizes[0];
  while (*dim + index.rank() < std::ssize(sizes)) index = unsqueezed(index, index.rank());
  return Picks{shape, {index}, {*dim}, false, first_slice(values.frame(), *dim)};
}

// Of x[:, i, j], whose tensors must be side by side, and of embedding, which has one tensor.
std::optional<Picks> picks_subscripted(Values& values, NodeSpan options, const Shape& sizes) {
  const bool is_tuple = options[0]->calls(Op::Tuple);
  const NodeSpan subscripts = is_tuple ? options[0]->operands() : options.first(1);
  const int64_t end = std::ssize(subscripts);
  const int64_t first = std::ranges::find_if(subscripts, holds_indices) - subscripts.begin();
  if (first == end || end > std::ssize(sizes)) return std::nullopt;
  Picks picks{.may_be_negative = is_tuple};
  for (int64_t d = 0; d < end; ++d) {
    if (d < first ? !subscripts[d]->type.is(Kind::None) : !holds_indices(subscripts[d])) return {};
    if (d < first) continue;
    Array index = values.plain(subscripts[d]);
    picks.shape = broadcast(picks.shape, index.sizes).value_or(Shape());
    picks.indices.push_back(std::move(index));
    picks.dims.push_back(d);
  }
  const int64_t rank = std::ssize(picks.shape);
  for (Array& index : picks.indices) {
    if (!surely_broadcasts(index.sizes, picks.shape)) return std::nullopt;
    for (int64_t d = end; d < std::ssize(sizes); ++d) index = unsqueezed(index, index.rank());
  }
  picks.shape.insert(picks.shape.begin(), sizes.begin(), sizes.begin() + first);
  picks.shape.insert(picks.shape.end(), sizes.begin() + end, sizes.end());
  picks.origin_of = [&frame = values.frame(), first, end, rank](const Array& whole) {
    TensorType type = whole.type();
    for (Shape* list : {&type.sizes, &type.strides.value()})
      list->insert(list->erase(list->begin() + first, list->begin() + end), rank, 1);
    return viewed(frame, whole, type, 0);
  };
  return picks;
}

// Calls `visit` on each indexed element of `whole`, beside the matching one of `parts`.
void each_pick(Frame& frame, const Picks& picks, const Array& whole, const Array& parts,
               const std::function<void(ir::Value in_whole, ir::Value in_parts)>& visit) {
  // Eager checks the indices even where it has nothing to move.
  const ir::Value zero = frame.builder.integer(0);
  frame.builder.require(zero < frame.value_of(product_of(picks.shape)), ir::kGivesUp);
  std::vector<Array> arrays = {picks.origin_of(whole), parts};
  arrays.insert(arrays.end(), picks.indices.begin(), picks.indices.end());
  each_element(frame, picks.shape, arrays, [&](const ir::Values& at) {
    ir::Value picked = at[0];
    for (size_t n = 0; n < picks.dims.size(); ++n) {
      const ir::Value size = frame.value_of(whole.sizes[picks.dims[n]]);
      ir::Value index = convert(element_at(picks.indices[n], at[2 + n]), ir::Scalar::I64);
      if (picks.may_be_negative) index = select(index < zero, index + size, index);
      frame.builder.require((zero <= index) & (index < size), ir::kGivesUp);
      picked = stepped(frame, whole, picks.dims[n], picked, index);
    }
    visit(picked, at[1]);
  });
}

bool emit_read(Values& values, const Node* call) {
  const Array self = values.plain(call->operand(0));
  const auto find = call->calls("gather") ? picks_along : picks_subscripted;
  const std::optional<Picks> picks = find(values, call->operands().subspan(1), self.sizes);
  if (!picks || picks->shape != call->type.tensor()->sizes) return false;
  Array out = values.output_for(call);
  each_pick(values.frame(), *picks, self, out,
            [&](ir::Value from, ir::Value to) { ir::store({to}, element_at(self, from)); });
  out.present = self.present;
  values.define(call, out);
  return true;
}

// Unless it has a padding row, or is scaled by frequency.
bool emit_embedding_gradient(Values& values, const Node* call) {
  const Value* scales = call->operand(4)->type.constant();
  if (call->operand(3)->type.integer() != -1 || !scales || *scales != false) return false;
  const Array rows = values.plain(call->operand(0));
  const std::optional<Picks> picks =
      picks_subscripted(values, call->operands().subspan(1), call->type.tensor()->sizes);
  if (!picks || picks->shape != rows.sizes) return false;
  Array out = values.output_for(call);
  emit_copy(values.frame(), Array::filled(out.dtype, {}, 0), out);
  each_pick(values.frame(), *picks, out, rows, [&](ir::Value to, ir::Value from) {
    ir::store({to}, element_at(out, to) + element_at(rows, from));
  });
  out.present = rows.present;
  values.define(call, out);
  return true;
}

}  // namespace

Array scattered_values(Values& values, std::string_view name, NodeSpan options, DType dtype) {
  if (name == "index_put") return values.plain(options[1]);
  const bool is_covered = name == "scatter.src" || name == "scatter.value" ||
                          name == "scatter_add" ||
                          (name == "index_add" && options[3]->type.integer() == 1);
  if (!is_covered) throw NoCode(std::string(name));
  if (name != "scatter.value") return values.plain(options[2]);
  // Eager refuses a number that the dtype can't hold.
  const Value* constant = options[2]->type.constant();
  const std::optional<double> number = constant ? constant->number() : std::nullopt;
  if (!number || !(std::abs(*number) <= std::numeric_limits<float>::max()))
    throw NoCode(std::string(name));
  return values.copy_of(Array::filled(dtype, values.array(options[1]).sizes, *number));
}

void emit_scatter(Values& values, const Primitive& scatter, NodeSpan options, const Array& source,
                  const Array& whole) {
  const ScatterTraits traits = scatter_traits(scatter);
  const bool is_put = traits.indexing == Indexing::Subscripts;
  const bool takes_slices = traits.indexing == Indexing::Slices;
  const auto find = is_put ? picks_subscripted : takes_slices ? picks_of_slices : picks_along;
  const std::optional<Picks> picks = find(values, options, whole.sizes);
  const Value* accumulates = is_put ? options[2]->type.constant() : nullptr;
  const auto fits = [&](const Shape& shape) {
    if (is_put) return accumulates && surely_broadcasts(source.sizes, shape);
    return takes_slices ? source.sizes == shape : covers(source.sizes, shape);
  };
  if (!picks || !fits(picks->shape) || source.dtype != whole.dtype ||
      !is_float_or_double(whole.dtype)) {
    throw NoCode(scatter.name);
  }
  const bool adds = traits.adds || (accumulates && accumulates->number() == 1);
  Frame& frame = values.frame();
  frame.builder.when(source.present ? *source.present : frame.builder.boolean(true), [&] {
    each_pick(frame, *picks, whole, source, [&](ir::Value to, ir::Value from) {
      const ir::Value x = element_at(source, from);
      ir::store({to}, adds ? element_at(whole, to) + x : x);
    });
  });
}

bool emit_gathers(Values& values, const Node* call) {
  if (!call->calls(Op::Aten) || !call->type.tensor() || !call->type.tensor()->has_sizes())
    return false;
  if (call->calls("index.Tensor") || call->calls("gather") || call->calls("embedding"))
    return emit_read(values, call);
  if (call->calls("embedding_dense_backward")) return emit_embedding_gradient(values, call);
  if (!call->primitive()->traits.in_place) return false;
  const std::string& name = call->primitive()->name;
  const NodeSpan options = call->operands().subspan(1);
  const Array source = scattered_values(values, name, options, call->type.tensor()->dtype);
  const Array start = values.array(call->operand(0));
  Array out = values.output_for(call);
  emit_copy(values.frame(), start, out);
  emit_scatter(values, *call->primitive(), options, source, out);
  out.present = both(source.present, start.present);
  values.define(call, out);
  return true;
}

}  // namespace anf::vm::loop
