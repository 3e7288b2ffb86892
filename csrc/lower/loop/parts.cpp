// Calls that take, place or change parts of tensors.
#include <algorithm>

#include "lower/loop/tensors.h"
#include "ops/infer.h"
#include "ops/primitives.h"
#include "ops/shapes.h"
#include "ops/updates.h"

namespace anf::vm::loop {
namespace {

// Each piece costs a masked load wherever the array is read.
constexpr size_t kMaxPieces = 8;

int64_t int_in(const Node* node) {
  if (!node->type.integer()) throw NoCode("an option that only a run can tell");
  return *node->type.integer();
}

int64_t dim_in(const Node* node, int64_t rank) {
  const auto dim = wrap_dim(node->type, rank);
  if (!dim) throw NoCode("a dimension that only a run can tell");
  return *dim;
}

const TensorType& sized_type(const Node* node) {
  const TensorType* type = node->type.tensor();
  if (!type || !type->has_sizes() || !type->device.is_cpu()) {
    throw NoCode("a value of type " + node->type.str());
  }
  return *type;
}

// `dim, start, end, step`, or with no step, `dim, index`.
struct Subscript {
  Subscript(const Node* call, size_t first, bool is_select) : is_select(is_select) {
    for (size_t i = 0; i < (is_select ? 2 : kStepOperands); ++i)
      operands.push_back(call->operand(first + i));
  }

  // Where it lies in a dimension of a constant size, if its bounds are constants and it has no
  // gaps.
  std::optional<std::pair<int64_t, int64_t>> span_in(const Shape& sizes) const {
    const auto size = sizes[dim_in(operands[0], std::ssize(sizes))].constant();
    const auto is_constant = [](const Node* node) { return node->type.constant(); };
    if (!size || !std::ranges::all_of(operands, is_constant)) return std::nullopt;
    const auto place = [&](const Node* bound, int64_t otherwise) {
      const int64_t index = bound->type.integer().value_or(otherwise);
      return index < 0 ? index + *size : index;
    };
    const int64_t start = place(operands[1], 0);
    if (is_select)
      return start >= 0 && start < *size ? std::optional(std::pair(start, int64_t{1}))
                                         : std::nullopt;
    const int64_t first = std::clamp<int64_t>(start, 0, *size);
    const int64_t length = std::clamp<int64_t>(place(operands[2], *size), first, *size) - first;
    if (operands[3]->type.integer() != 1 || length == 0) return std::nullopt;
    return std::pair(first, length);
  }

  bool is_select;
  Nodes operands;
};

// Nothing if a view would have to copy, or might be an error.
std::optional<std::vector<Array>> views_of(Frame& frame, const Primitive& view, const Array& base,
                                           NodeSpan options) {
  std::vector<Type> types = types_of(options);
  types.insert(types.begin(), base.type());
  const auto views = infer_views(view, types);
  if (!views) return std::nullopt;
  std::vector<Array> arrays;
  for (const View& found : *views) {
    if (found.copies || found.offset.is_unknown() || !found.type.strides) return std::nullopt;
    arrays.push_back(viewed(frame, base, found.type, found.offset));
  }
  return arrays;
}

// `length` is what a slice must come to, if its bounds are known only at run time.
Array part_of(Values& values, const Array& whole, const Subscript& subscript, const Size& length) {
  const Nodes& x = subscript.operands;
  const Primitive& view = *primitive(subscript.is_select ? "select.int" : "slice.Tensor");
  if (const auto known = views_of(values.frame(), view, whole, x)) return known->front();
  const int64_t dim = dim_in(x[0], whole.rank());
  if (subscript.is_select) return select_at(values.frame(), whole, dim, values.number(x[1]));
  const auto is_variable = [](const Node* bound) {
    return bound->type.is(Kind::Int) && !bound->is_constant();
  };
  if (!is_variable(x[1]) || !is_variable(x[2]) || x[3]->type.integer() != 1)
    throw NoCode("this slice");
  return slice_at(values.frame(), whole, dim, values.number(x[1]), values.number(x[2]), length);
}

// An array that can become some of the pieces of one with this fill.
Array as_pieces(Values& values, const Node* node, double fill) {
  Array array = values.array(node);
  if (!array.is_plain() && (array.fill != fill || array.pieces.size() > kMaxPieces))
    array = values.plain(node);
  array.fill = fill;
  return array;
}

// The part, among zeros. The subscripts lead from the whole to the part.
std::optional<Array> embedded(Values& values, const Node* part, Shape sizes,
                              std::span<const Subscript> path) {
  if (path.empty()) {
    return sized_type(part).sizes == sizes ? std::optional(as_pieces(values, part, 0))
                                           : std::nullopt;
  }
  const int64_t dim = dim_in(path[0].operands[0], std::ssize(sizes));
  const auto span = path[0].span_in(sizes);
  if (!span) return std::nullopt;
  const int64_t size = std::exchange(sizes[dim], span->second).hint();
  if (path[0].is_select) sizes.erase(sizes.begin() + dim);
  std::optional<Array> inner = embedded(values, part, sizes, path.subspan(1));
  if (!inner) return std::nullopt;
  return window(values.frame(), path[0].is_select ? unsqueezed(*inner, dim) : *inner, dim,
                -span->first, size);
}

Array zeros_with(Values& values, const Node* call, const Nest::Input& part,
                 const std::function<Array(const Array&)>& place) {
  Array out = values.output_for(call);
  emit_copy(values.frame(), Array::filled(out.dtype, {}, 0), out);
  emit_copy(values.frame(), part, place(out));
  if (const auto* array = std::get_if<Array>(&part)) out.present = array->present;
  return out;
}

// select_backward and slice_backward
Array embed(Values& values, const Node* call) {
  const Subscript subscript(call, 2, call->calls("select_backward"));
  const Node* part = call->operand(0);
  if (auto lazy = embedded(values, part, sized_type(call).sizes, {&subscript, 1})) return *lazy;
  const Array given = values.array(part);
  const int64_t dim = dim_in(subscript.operands[0], sized_type(call).rank());
  return zeros_with(values, call, given, [&](const Array& out) {
    return part_of(values, out, subscript, subscript.is_select ? kUnknown : given.sizes[dim]);
  });
}

Array pad(Values& values, const Node* call) {
  const Value* fill = call->operand(2)->type.constant();
  const Type& widths = call->operand(1)->type;
  if (!fill || !fill->number() || !widths.constant())
    throw NoCode("a pad that only a run can tell");
  Array array = as_pieces(values, call->operand(0), *fill->number());
  if (array.adds && array.fill != 0) throw NoCode("this pad");
  for (size_t i = 0; i < widths.elements().size(); i += 2) {
    const int64_t dim = array.rank() - 1 - static_cast<int64_t>(i / 2);
    if (widths.elements()[i].integer() == 0 && widths.elements()[i + 1].integer() == 0) continue;
    const auto length = sized_type(call).sizes[dim].constant();
    if (!length) throw NoCode("a pad along a size that varies");
    array = window(values.frame(), array, dim, -widths.elements()[i].integer().value(), *length);
  }
  return array;
}

Array roll(Values& values, const Node* call) {
  const Type& shifts = call->operand(1)->type;
  const Type& dims = call->operand(2)->type;
  Array array = values.plain(call->operand(0));
  const bool is_flat = dims.elements().empty() && array.rank() == 1;
  if (!shifts.constant() || !dims.constant() ||
      shifts.elements().size() != (is_flat ? 1 : dims.elements().size())) {
    throw NoCode("this roll");
  }
  for (size_t i = 0; i < shifts.elements().size(); ++i) {
    const int64_t dim = is_flat ? 0 : wrap_dim(dims.elements()[i], array.rank()).value();
    const int64_t size = array.sizes[dim].constant().value_or(0);
    if (size == 0) throw NoCode("a roll along a size that varies");
    const int64_t shift = (shifts.elements()[i].integer().value() % size + size) % size;
    const Array wrapped = window(values.frame(), array, dim, size - shift, size);
    array = window(values.frame(), array, dim, -shift, size);
    add_pieces(array, wrapped);
  }
  return array;
}

// cat and stack. Long parts are copied, since each would otherwise be read under a mask.
Array concatenate(Values& values, const Node* call) {
  const TensorType& type = sized_type(call);
  const int64_t dim = dim_in(call->operand(1), type.rank());
  const auto size = type.sizes[dim].constant();
  if (!size || !call->operand(0)->calls(Op::Tuple)) throw NoCode("a cat along a size that varies");
  const NodeSpan parts = call->operand(0)->operands();
  const bool is_lazy = parts.size() <= kMaxPieces && type.numel().hint() <= 16;
  Array out = is_lazy ? Array::filled(type.dtype, type.sizes, 0) : values.output_for(call);
  int64_t start = 0;
  for (const Node* node : parts) {
    Array part = is_lazy ? as_pieces(values, node, 0) : values.array(node);
    if (call->calls("stack")) part = unsqueezed(part, dim);
    Shape sizes = type.sizes;
    if (part.rank() == type.rank()) sizes[dim] = part.sizes[dim];
    if (part.dtype != type.dtype || part.sizes != sizes || !sizes[dim].constant())
      throw NoCode("this cat");
    if (is_lazy) {
      add_pieces(out, window(values.frame(), part, dim, -start, *size));
    } else if (sizes[dim] != 0) {
      emit_copy(values.frame(), part, window(values.frame(), out, dim, start, sizes[dim].hint()));
    }
    start += sizes[dim].hint();
  }
  out.present = values.presence(call->operand(0));
  return out;
}

// diag_embed, diagonal_backward and eye
Array on_diagonal(Values& values, const Node* call) {
  Frame& frame = values.frame();
  if (call->calls("eye")) {
    return zeros_with(values, call, Array::filled(sized_type(call).dtype, {}, 1),
                      [&](const Array& out) { return diagonal_of(frame, out, 0, 0, 1); });
  }
  const auto option = [&](const char* name) {
    return int_in(call->operand(call->primitive()->position(name)));
  };
  return zeros_with(values, call, values.array(call->operand(0)), [&](const Array& out) {
    return diagonal_of(frame, out, option("offset"), option("dim1"), option("dim2"));
  });
}

std::optional<Array> rearranged(Values& values, const Node* call) {
  if (call->calls("full")) {
    const Value* fill = call->operand(1)->type.constant();
    const TensorType& type = sized_type(call);
    if (!fill || !fill->number() || !is_float_or_double(type.dtype) || call->type.maybe_zero() ||
        !has_valid_sizes(*call->primitive(), types_of(call->operands()))) {
      return std::nullopt;
    }
    return Array::filled(type.dtype, type.sizes, *fill->number());
  }
  if (call->calls("new_zeros") && is_float_or_double(sized_type(call).dtype) &&
      has_valid_sizes(*call->primitive(), types_of(call->operands()))) {
    Array zeros = Array::filled(sized_type(call).dtype, sized_type(call).sizes, 0);
    zeros.present = values.presence(call->operand(0));
    return zeros;
  }
  const bool is_empty =
      call->calls("new_empty") || call->calls("empty_like") || call->calls("empty.memory_format");
  if (is_empty && is_float_or_double(sized_type(call).dtype) && sized_type(call).is_static())
    return Array::filled(sized_type(call).dtype, sized_type(call).sizes, 0);
  if (call->calls("eye") || call->calls("diag_embed") || call->calls("diagonal_backward")) {
    return on_diagonal(values, call);
  }
  if (call->calls(Family::Embed)) return embed(values, call);
  if (call->calls(Family::Concat)) return concatenate(values, call);
  if (call->calls("constant_pad_nd")) return pad(values, call);
  if (call->calls("roll")) return roll(values, call);
  if (call->calls("diagonal")) {
    return diagonal_of(values.frame(), values.plain(call->operand(0)), int_in(call->operand(1)),
                       int_in(call->operand(2)), int_in(call->operand(3)));
  }
  if (!takes_part(call)) return std::nullopt;
  const Subscript subscript(call, 1, call->calls("select.int"));
  const Array whole = values.array(call->operand(0));
  const int64_t dim = dim_in(call->operand(1), whole.rank());
  if (const auto span = subscript.span_in(whole.sizes); span && !subscript.is_select) {
    return window(values.frame(), whole, dim, span->first, span->second);
  }
  const Size length = subscript.is_select ? kUnknown : sized_type(call).sizes[dim];
  return part_of(values, values.plain(call->operand(0)), subscript, length);
}

// add_at(sum, ...) of a sum that is all pieces gains one more, and moves no element.
std::optional<Array> with_addend(Values& values, const Node* call, const Node* addend,
                                 std::span<const Subscript> path) {
  Array sum = values.array(call->operand(0));
  if (sum.is_plain() || sum.fill != 0 || sum.pieces.size() >= kMaxPieces) return std::nullopt;
  std::optional<Array> part = embedded(values, addend, sum.sizes, path);
  if (!part || part->dtype != sum.dtype) return std::nullopt;
  for (Array* term : {&sum, &*part}) {
    for (Array::Piece& piece : term->pieces) piece.present = both(piece.present, term->present);
  }
  add_pieces(sum, *part);
  sum.adds = true;
  sum.present = either(sum.present, part->present);
  return sum;
}

// A WriteAt or an AddAt, taken apart.
struct Update {
  const Node* call;
  bool is_sum;
  const Primitive* how;  // The operator that writes to the part, if one does.
  NodeSpan options;      // That operator's, or else the value.
  std::vector<Subscript> path;
};

// The memory that an update writes to. A value that lies in it is first copied out.
Array destination(Values& values, const Node* call, Array& value) {
  Array whole = writable(values, call->operand(0), call);
  if (!is_float_or_double(whole.dtype)) throw NoCode("a write to a tensor of ints");
  if (std::ranges::count(value.pieces, whole.pieces[0].buffer, &Array::Piece::buffer) > 0) {
    value = values.copy_of(value);
  }
  return whole;
}

Array with_scattered(Values& values, const Update& update) {
  const DType dtype = sized_type(update.call).dtype;
  Array value = scattered_values(values, update.how->name, update.options, dtype);
  Array whole = destination(values, update.call, value);
  Array part = whole;
  for (const Subscript& subscript : update.path) part = part_of(values, part, subscript, kUnknown);
  if (update.is_sum) fill_if_absent(values.frame(), whole);
  emit_scatter(values, *update.how, update.options, value, part);
  whole.present = (update.is_sum ? either : both)(whole.present, value.present);
  return whole;
}

Array with_part(Values& values, const Update& update) {
  const Node* given = update.options[0];
  if (update.is_sum) {
    if (auto lazy = with_addend(values, update.call, given, update.path)) return std::move(*lazy);
  }
  const bool is_tensor = given->type.is(Kind::Tensor);
  Array value = is_tensor ? values.array(given) : Array();
  Array whole = destination(values, update.call, value);
  Array part = whole;
  for (const Subscript& subscript : update.path) {
    // Only the value can tell the length of a slice whose bounds are run-time ints.
    const bool is_told =
        &subscript == &update.path.back() && value.rank() == part.rank() && !subscript.is_select;
    const Size length =
        is_told ? value.sizes[dim_in(subscript.operands[0], part.rank())] : kUnknown;
    part = part_of(values, part, subscript, length);
  }
  if (update.how ? !surely_broadcasts(value.sizes, part.sizes) : value.sizes != part.sizes) {
    throw NoCode("sizes that don't fit");
  }
  Frame& frame = values.frame();
  if (update.is_sum) {
    fill_if_absent(frame, whole);
    const ir::Value is_there = value.present ? *value.present : frame.builder.boolean(true);
    frame.builder.when(is_there, [&] { emit_add(frame, value, part); });
  } else {
    emit_copy(frame, is_tensor ? Nest::Input(value) : values.number(given), part);
  }
  whole.present = (update.is_sum ? either : both)(whole.present, value.present);
  return whole;
}

}  // namespace

bool emit_view(Values& values, const Node* call) {
  if (!call->calls(Op::Aten)) return false;
  if (std::optional<Array> array = rearranged(values, call)) {
    if (array->sizes != sized_type(call).sizes) throw NoCode("sizes that don't fit");
    values.define(call, std::move(*array));
    return true;
  }
  if (!call->primitive()->is_view) return false;
  const Array base = values.plain(call->operand(0));
  const NodeSpan options = call->operands().subspan(1);
  auto views = views_of(values.frame(), *call->primitive(), base, options);
  if (!views && call->calls(Family::Reshape)) {
    views = views_of(values.frame(), *call->primitive(), values.copy_of(base), options);
  }
  if (!views) return false;
  Item item;
  for (Array& view : *views) item.elements.push_back({std::move(view)});
  values.define(call, call->calls(Family::Split) ? item : item.elements[0]);
  return true;
}

const Node* updated_operand(const Node* call) {
  return call->calls(Op::WriteAt) || call->calls(Op::AddAt) ? call->operand(0) : nullptr;
}

Array writable(Values& values, const Node* node, const Node* user) {
  values.plain(node);
  if (values.can_overwrite(node, user)) return values.array(node);
  return values.copy_of(values.array(node));
}

void fill_if_absent(Frame& frame, const Array& sum) {
  if (!sum.present) return;
  frame.builder.when(!*sum.present,
                     [&] { emit_copy(frame, Array::filled(sum.dtype, {}, 0), sum); });
}

bool emit_update(Values& values, const Node* call) {
  if (!updated_operand(call)) return false;
  const size_t first = position_of_how(call->primitive()->op) + 1;
  const auto* name = call->operand(first - 1)->value.as<std::string>();
  const Primitive* how = name ? primitive(*name) : nullptr;
  Update update{call, call->calls(Op::AddAt), how, call->operands().subspan(first)};
  for (size_t i = first + (how ? how->arguments.size() - 1 : 1); i < call->operands().size();
       i += kStepOperands) {
    update.path.emplace_back(call, i, call->operand(i + 3)->type.is(Kind::None));
  }
  const bool scatters = how && how->traits.in_place;
  values.define(call, scatters ? with_scattered(values, update) : with_part(values, update));
  return true;
}

}  // namespace anf::vm::loop
