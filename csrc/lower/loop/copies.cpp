// Calls that copy elements to other places, in ways that an array's pieces can't describe.
#include <algorithm>

#include "lower/loop/tensors.h"
#include "ops/shapes.h"

namespace anf::vm::loop {
namespace {

std::optional<Ints> ints_in(const Node* list) {
  if (!list->type.constant()) return std::nullopt;
  Ints found;
  for (const Type& element : list->type.elements()) found.push_back(element.integer().value());
  return found;
}

// Each gives false unless it surely fills `out` as ATen would.
bool flip(Values& values, const Node* call, const Array& out) {
  Array from = values.plain(call->operand(0));
  const auto dims = ints_in(call->operand(1));
  if (!dims || from.sizes != out.sizes || from.rank() == 0) return false;
  for (const int64_t dim : *dims)
    from = reversed(values.frame(), from, dim < 0 ? dim + from.rank() : dim);
  emit_copy(values.frame(), from, out);
  return true;
}

bool repeat(Values& values, const Node* call, const Array& out) {
  Array from = values.plain(call->operand(0));
  const auto times = ints_in(call->operand(1));
  if (!times || std::ssize(*times) != out.rank() || from.rank() > out.rank()) return false;
  while (from.rank() < out.rank()) from = unsqueezed(from, 0);
  TensorType tiles{out.dtype, c10::kCPU, {}, Shape()};
  for (int64_t d = 0; d < out.rank(); ++d) {
    const Size size = from.sizes[2 * d];
    if (size * (*times)[d] != out.sizes[d]) return false;
    tiles.sizes.insert(tiles.sizes.end(), {(*times)[d], size});
    tiles.strides->insert(tiles.strides->end(), {out.strides()[d] * size, out.strides()[d]});
    from = unsqueezed(from, 2 * d);
  }
  emit_copy(values.frame(), from, viewed(values.frame(), out, tiles, 0));
  return true;
}

bool set_diagonal(Values& values, const Node* call, const Array& out) {
  const auto option = [&](size_t i) { return call->operand(i)->type.integer(); };
  const Array whole = values.array(call->operand(0));
  const Array entries = values.array(call->operand(1));
  if (!option(2) || !option(3) || !option(4) || whole.sizes != out.sizes) return false;
  const Array diagonal =
      diagonal_of(values.frame(), out, option(2).value(), option(3).value(), option(4).value());
  if (entries.sizes != diagonal.sizes) return false;
  emit_copy(values.frame(), whole, out);
  emit_copy(values.frame(), entries, diagonal);
  return true;
}

// The pads that repeat or mirror an edge, and their gradients.
class EdgePad {
 public:
  EdgePad(Frame& frame, const Node* call)
      : frame_(frame),
        mirrors_(call->primitive()->name.starts_with("reflection")),
        widths_(ints_in(call->operands().back()).value_or(Ints())) {}

  bool fits(const Shape& inside, Shape padded) const {
    if (widths_.empty() || widths_.size() > 2 * padded.size() || inside.size() != padded.size())
      return false;
    for (size_t i = 0; i < widths_.size(); ++i) {
      const size_t dim = padded.size() - 1 - i / 2;
      const int64_t size = inside[dim].constant().value_or(0);
      if (size < 1 || widths_[i] < 0 || (mirrors_ && widths_[i] >= size)) return false;
      padded[dim] = padded[dim] - widths_[i];
    }
    return padded == inside;
  }

  // Without its pads, except those of its last `kept` dimensions.
  Array inside(Array padded, size_t kept = 0) const {
    for (size_t i = 2 * kept; i < widths_.size(); i += 2) {
      const int64_t dim = padded.rank() - 1 - static_cast<int64_t>(i / 2);
      padded = slice_of(frame_, padded, dim, widths_[i],
                        padded.sizes[dim].hint() - widths_[i] - widths_[i + 1]);
    }
    return padded;
  }

  // Pairs each pad of the n-th dimension from the end with its source. Those of later dimensions
  // are part of both, which gives the corners.
  void each_edge(const Array& padded, size_t n,
                 const std::function<void(const Array& pad, const Array& source)>& visit) const {
    const Array all = inside(padded, n + 1);
    const int64_t dim = all.rank() - 1 - static_cast<int64_t>(n);
    for (size_t side = 0; side < 2; ++side) {
      const int64_t width = widths_[2 * n + side];
      if (width == 0) continue;
      const Array turned = side == 0 ? all : reversed(frame_, all, dim);
      const Array source =
          slice_of(frame_, turned, dim, width + (mirrors_ ? 1 : 0), mirrors_ ? width : 1);
      visit(slice_of(frame_, turned, dim, 0, width), reversed(frame_, source, dim));
    }
  }

  size_t dims() const { return widths_.size() / 2; }

 private:
  Frame& frame_;
  bool mirrors_;
  Ints widths_;
};

bool pad_edges(Values& values, const Node* call, const Array& out) {
  Frame& frame = values.frame();
  const EdgePad pad(frame, call);
  const Array from = values.array(call->operand(0));
  if (!pad.fits(from.sizes, out.sizes)) return false;
  emit_copy(frame, from, pad.inside(out));
  for (size_t n = 0; n < pad.dims(); ++n)
    pad.each_edge(out, n, [&](const Array& to, const Array& x) { emit_copy(frame, x, to); });
  return true;
}

bool fold_edges(Values& values, const Node* call, const Array& out) {
  Frame& frame = values.frame();
  const EdgePad pad(frame, call);
  const Array dout = values.array(call->operand(0));
  if (!pad.fits(out.sizes, dout.sizes)) return false;
  const Array sum = values.copy_of(dout);
  for (size_t n = pad.dims(); n-- > 0;) {
    pad.each_edge(sum, n, [&](const Array& term, const Array& to) {
      const int64_t dim = sum.rank() - 1 - static_cast<int64_t>(n);
      const int64_t width = to.sizes[dim].hint();
      for (int64_t start = 0; start < term.sizes[dim].hint(); start += width)
        emit_add(frame, slice_of(frame, term, dim, start, width), to);
    });
  }
  emit_copy(frame, pad.inside(sum), out);
  return true;
}

using Copier = bool (*)(Values&, const Node*, const Array&);

Copier copier_of(std::string_view name) {
  if (name.starts_with("reflection_pad") || name.starts_with("replication_pad"))
    return name.ends_with("_backward") ? fold_edges : pad_edges;
  if (name == "diagonal_scatter") return set_diagonal;
  return name == "flip" ? flip : name == "repeat" ? repeat : nullptr;
}

}  // namespace

bool has_sizes_of_its_own(const Node* call) {
  return copier_of(call->primitive()->name) || call->calls("convolution") ||
         call->calls("convolution_backward");
}

bool emit_copies(Values& values, const Node* call) {
  const Copier copier = copier_of(call->primitive()->name);
  const TensorType* type = call->type.tensor();
  if (!copier || !type || !is_float_or_double(type->dtype)) return false;
  Presence present;
  for (const Node* operand : call->operands()) {
    if (operand->type.tensor()) present = both(present, values.array(operand).present);
  }
  Array out = values.output_for(call);
  if (!copier(values, call, out)) return false;
  out.present = present;
  values.define(call, out);
  return true;
}

}  // namespace anf::vm::loop
