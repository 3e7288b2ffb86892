#include "kernels/ir/nest.h"

#include <algorithm>
#include <cmath>

#include "kernels/ir/elementary.h"
#include "kernels/ir/schedule.h"
#include "kernels/ir/steps.h"

namespace anf::kernels::ir {
namespace {

using Mask = std::optional<Value>;  // Nothing stands for "everywhere".

Mask both(const Mask& a, const Mask& b) { return a && b ? Mask(*a & *b) : a ? a : b; }

// Where the loops that are open have got to in one stream.
struct Cursor {
  Value pointer;
  Mask is_inside;
  Mask is_inside_lanes;  // The same in every lane. LLVM would not move that out of the loops.
};

using Cursors = std::vector<Cursor>;

double identity_of(Math reduction) {
  if (reduction == Math::Add) return 0;
  return reduction == Math::Maximum ? -INFINITY : INFINITY;
}

class NestEmitter {
 public:
  NestEmitter(const Target& target, const Nest& nest)
      : target_(target),
        b_(target.builder),
        nest_(nest),
        plan_(nest, target.vector_bytes),
        axes_(plan_.axes),
        partials_(nest.outputs.size()) {}

  void run() {
    for (const Axis& axis : axes_) {
      Values& strides = strides_.emplace_back();
      for (size_t i = 0; i < axis.strides.size(); ++i)
        strides.push_back(value_of(axis.strides[i] * bytes_of(plan_.streams[i]->element)));
      extents_.push_back(value_of(axis.extent));
    }
    for (size_t i = 0; i < nest_.outputs.size(); ++i) {
      if (plan_.visits(i) != 1 && !nest_.outputs[i].accumulates) clear(nest_.outputs[i]);
    }
    for (const Nest::Stream* stream : plan_.streams)
      starts_.push_back({stream->data, stream->present, in_lanes(stream->present)});
    for (const Nest::Input& input : nest_.inputs) {
      std::optional<Value>& number = numbers_.emplace_back(input.number);
      if (number && number->type().scalar != Scalar::Bool) number = convert(*number, nest_.compute);
      number = in_lanes(number);
    }
    emit_level(0, starts_);
  }

 private:
  Value value_of(const Size& size) {
    return size.is_symbolic() ? target_.value_of(size) : b_.integer(size.constant().value());
  }

  Mask in_lanes(const Mask& one) const { return one ? Mask(splat(*one, plan_.lanes)) : one; }

  void clear(const Nest::Output& output) {
    Nest fill{nest_.shape, nest_.compute, {{Math::Constant, {}, identity_of(output.reduction)}}};
    for (size_t d = 0; d < fill.shape.size(); ++d) {
      if (output.to.strides[d] == 0) fill.shape[d] = 1;
    }
    fill.outputs.push_back({0, output.to});
    emit(target_, fill);
  }

  static Mask within(const Axis& axis, size_t stream, Value index) {
    const auto bound = [&](const Size& size) {
      return index.like(static_cast<double>(size.constant().value()));
    };
    Mask is_inside;
    if (axis.begin[stream] != 0) is_inside = bound(axis.begin[stream]) <= index;
    if (axis.end[stream] != axis.extent)
      is_inside = both(is_inside, index < bound(axis.end[stream]));
    return is_inside;
  }

  // The likely count of terms that each lane of an output's register takes.
  std::optional<int64_t> terms_in_register(size_t output) const {
    int64_t terms = 1;
    for (size_t level = plan_.register_level(output); level < axes_.size(); ++level) {
      const auto extent = axes_[level].extent.constant();
      if (!extent) return std::nullopt;
      terms *= (*extent + step_of(level) - 1) / step_of(level);
    }
    return terms;
  }

  bool is_long_sum(size_t output) const {
    return nest_.outputs[output].reduction == Math::Add &&
           terms_in_register(output).value_or(INT64_MAX) > kMostSingleTerms;
  }

  Value identity(size_t output, Scalar scalar) {
    return b_.constant({scalar, plan_.lanes}, identity_of(nest_.outputs[output].reduction));
  }

  int64_t step_of(size_t level) const { return level == plan_.vector_level ? plan_.lanes : 1; }

  // Emits the loops from this level in, and finishes the reductions that span just those.
  void emit_level(size_t level, const Cursors& cursors) {
    if (level == axes_.size()) return emit_interior_or_edge(cursors);
    std::vector<size_t> started;
    for (size_t i = 0; i < partials_.size(); ++i) {
      if (plan_.register_level(i) != level) continue;
      partials_[started.emplace_back(i)] =
          identity(i, is_long_sum(i) ? Scalar::F64 : nest_.compute);
    }
    const Value zero = b_.integer(0);
    const Value extent = extents_[level];
    if (level != plan_.vector_level || divide_exactly(axes_[level].extent, plan_.lanes)) {
      emit_loop(level, cursors, zero, extent, false);
    } else if (target_.vector_bytes == 64 && !is_long_row()) {
      emit_loop(level, cursors, zero, extent, true);
    } else {
      // Only AVX-512 has masks that cost next to nothing.
      const auto known = extent.known();
      const Value whole = known ? b_.integer(*known / plan_.lanes * plan_.lanes)
                                : extent & b_.integer(-plan_.lanes);
      emit_loop(level, cursors, zero, whole, false);
      emit_loop(level, cursors, whole, extent, true);
    }
    for (const size_t i : started) {
      Value total = std::exchange(partials_[i], std::nullopt).value();
      if (level > plan_.vector_level) {
        write(i, vector_at(cursors, plan_.stream_of(i)), total);
        continue;
      }
      const Math math = nest_.outputs[i].reduction;
      total = reduce(total, [math](Value a, Value b) { return compute(math, {a, b}); });
      write(i, {cursors[plan_.stream_of(i)].pointer}, total);
    }
  }

  // A cheap body is worth a second copy, to keep the mask out of most of its trips.
  bool is_long_row() const {
    constexpr int64_t kLong = 256, kCheap = 4;
    return axes_[plan_.vector_level].extent.hint() >= kLong && plan_.weight <= kCheap;
  }

  // Counting a loop of a few cheap trips would cost as much as its work.
  bool unrolls(size_t level) const {
    int64_t size = plan_.weight + std::ssize(plan_.streams);
    for (; level < axes_.size() && size <= target_.most_unrolled; ++level) {
      const int64_t extent = axes_[level].extent.constant().value_or(INT32_MAX);
      size *= (extent + step_of(level) - 1) / step_of(level);
    }
    return size <= target_.most_unrolled;
  }

  // Far outside a piece, the index of its nearest edge. The lanes are then all masked off, but a
  // load that points to a page that isn't mapped would still take hundreds of cycles.
  Value near(size_t level, size_t stream, Value index) {
    const Axis& axis = axes_[level];
    if (!axis.is_bounded(stream)) return index;
    const int64_t step = step_of(level);
    const Value least = b_.integer(axis.begin[stream].hint() / step * step);
    const Value most = value_of(axis.end[stream] - 1);
    if (least.known() > 0) index = select(index < least, least, index);
    return (axis.extent - axis.end[stream]).hint() < step ? index
                                                          : select(most < index, most, index);
  }

  void emit_loop(size_t level, const Cursors& cursors, Value begin, Value end, bool is_masked) {
    const auto trip = [&](Value index) {
      Cursors inner = cursors;
      for (size_t i = 0; i < inner.size(); ++i) {
        if (axes_[level].strides[i] != 0)
          inner[i].pointer = offset(inner[i].pointer, near(level, i, index) * strides_[level][i]);
        if (level == plan_.vector_level || !axes_[level].is_bounded(i)) continue;
        inner[i].is_inside = both(inner[i].is_inside, within(axes_[level], i, index));
        inner[i].is_inside_lanes = in_lanes(inner[i].is_inside);
      }
      if (level == plan_.vector_level) start_vector(index, is_masked);
      const Mask outer = is_interior_;
      if (plan_.has_interior && axes_[level].has_bounds()) {
        const auto [first, last] = axes_[level].interior();
        is_interior_ = both(
            outer, (b_.integer(first) <= index) & (index <= b_.integer(last - step_of(level))));
      }
      emit_level(level + 1, inner);
      is_interior_ = outer;
    };
    if (unrolls(level)) {
      for (int64_t i = begin.known().value(); i < end.known().value(); i += step_of(level))
        trip(b_.integer(i));
      return;
    }
    const int64_t step = step_of(level);
    // A long sum is made of short ones. Floats need then be widened only now and again, and
    // doubles, than which nothing is wider, keep their error small.
    const bool is_single = nest_.compute == Scalar::F32;
    if (!has_long_sum() || (is_single && level + 1 < axes_.size()))
      return repeat(begin, end, step, trip);
    const int64_t stretch = (is_single ? kMostSingleTerms : 256) * step;
    repeat(begin, end, stretch, [&](Value first) {
      const std::vector<std::optional<Value>> outer = partials_;
      for (size_t i = 0; i < outer.size(); ++i) {
        if (outer[i]) partials_[i] = identity(i, nest_.compute);
      }
      const Value last = first + b_.integer(stretch);
      repeat(first, select(last < end, last, end), step, trip);
      for (size_t i = 0; i < outer.size(); ++i) {
        const std::optional<Value>& before = outer[i];
        if (!before) continue;
        const Value term = convert(partials_[i].value(), before->type().scalar);
        partials_[i] = compute(nest_.outputs[i].reduction, {*before, term});
      }
    });
  }

  bool has_long_sum() const {
    for (size_t i = 0; i < partials_.size(); ++i) {
      if (partials_[i] && is_long_sum(i)) return true;
    }
    return false;
  }

  // A loop that carries the partial results.
  void repeat(Value begin, Value end, int64_t step, const std::function<void(Value)>& trip) {
    set_partials(b_.repeat(begin, end, step, partials(), [&](Value index, const Values& carries) {
      set_partials(carries);
      trip(index);
      return partials();
    }));
  }

  Values partials() const {
    Values open;
    for (const std::optional<Value>& partial : partials_) {
      if (partial) open.push_back(*partial);
    }
    return open;
  }

  void set_partials(const Values& values) {
    auto next = values.begin();
    for (std::optional<Value>& partial : partials_) {
      if (partial) partial = *next++;
    }
  }

  void start_vector(Value index, bool is_masked) {
    tail_.reset();
    if (!is_masked && !axes_[plan_.vector_level].has_bounds()) return;
    // Ints as wide as the elements give masks that need no conversion.
    const Scalar width = bytes_of(nest_.compute) == 8 ? Scalar::I64 : Scalar::I32;
    const auto spread = [&](Value x) { return splat(convert(x, width), plan_.lanes); };
    const Value numbers = b_.add(Op::Iota, {width, plan_.lanes}, {});
    if (axes_[plan_.vector_level].has_bounds()) positions_ = spread(index) + numbers;
    if (!is_masked) return;
    // What is left of a row may not fit such an int.
    const Value left = extents_[plan_.vector_level] - index;
    const Value lanes = b_.integer(plan_.lanes);
    tail_ = numbers < spread(select(left < lanes, left, lanes));
  }

  Access vector_at(const Cursors& cursors, size_t stream) const {
    return {cursors[stream].pointer, strides_[plan_.vector_level][stream], tail_};
  }

  // Away from a stencil's edges, each piece is there for a whole vector or not at all.
  void emit_interior_or_edge(const Cursors& cursors) {
    if (!is_interior_) return emit_body(cursors);
    const Values before = partials();
    const auto side = [&](bool is_interior) {
      set_partials(before);
      needs_no_bounds_ = is_interior;
      emit_body(cursors);
      return partials();
    };
    set_partials(b_.choose(*is_interior_, [&] { return side(true); }, [&] { return side(false); }));
  }

  // The processor's own prefetching starts afresh on each page, and then leaves the loop waiting.
  void prefetch(const Cursors& cursors) {
    constexpr int64_t kLine = 64, kAhead = 2048;
    for (size_t i = 0; i < cursors.size(); ++i) {
      if (!plan_.is_streamed(i)) continue;
      for (int64_t at = 0; at < plan_.lanes * bytes_of(plan_.streams[i]->element); at += kLine)
        b_.add_effect(Op::Prefetch, {offset(cursors[i].pointer, kAhead + at)});
    }
  }

  // Everything is read before anything is written, since an output may lie where an input does.
  void emit_body(const Cursors& cursors) {
    prefetch(cursors);
    std::vector<int> wanted;
    for (const Nest::Output& output : nest_.outputs) wanted.push_back(output.step);
    const Values steps = compute_steps(b_, nest_.steps, wanted, {nest_.compute, plan_.lanes},
                                       [&](int input) { return read(cursors, input); });
    for (size_t i = 0; i < partials_.size(); ++i) {
      const Nest::Output& output = nest_.outputs[i];
      std::optional<Value>& partial = partials_[i];
      if (!partial) {
        write(i, vector_at(cursors, plan_.stream_of(i)), steps[output.step]);
        continue;
      }
      const Value term = convert(steps[output.step], partial->type().scalar);
      const Value next = compute(output.reduction, {*partial, term});
      partial = tail_ ? select(*tail_, next, *partial) : next;
    }
  }

  void write(size_t index, const Access& access, Value value) {
    const Nest::Output& output = nest_.outputs[index];
    if (output.scale != 1) {
      if (!value.type().is_float()) value = convert(value, nest_.compute);
      if (output.to.element == Scalar::F64) value = convert(value, Scalar::F64);
      value = value * value.like(output.scale);
    }
    value = convert(value, output.to.element);
    if (output.accumulates || plan_.visits(index) != 1)
      value = compute(output.reduction, {load(value.type(), access), value});
    store(access, value);
  }

  // Outside the piece, the lanes are those of `otherwise`.
  Value read_piece(const Cursors& cursors, size_t stream, Value otherwise) {
    const Cursor& cursor = cursors[stream];
    const Axis& axis = axes_[plan_.vector_level];
    const bool is_bounded = axis.is_bounded(stream) && !needs_no_bounds_;
    const Mask in_row = is_bounded ? within(axis, stream, positions_) : Mask();
    const Cursor& outer = needs_no_bounds_ ? starts_[stream] : cursor;
    const Mask mask = both(outer.is_inside_lanes, in_row);
    const Type type = otherwise.type();
    if (axis.strides[stream] != 0) {
      Access access = vector_at(cursors, stream);
      access.mask = both(mask, tail_);
      return load(type, access, otherwise);
    }
    const Value one = splat(load({type.scalar}, {cursor.pointer, {}, outer.is_inside}), type.lanes);
    return mask ? select(*mask, one, otherwise) : one;
  }

  Value read(const Cursors& cursors, size_t index) {
    const Nest::Input& input = nest_.inputs[index];
    if (const std::optional<Value>& number = numbers_[index]) return *number;
    size_t stream = 0;
    for (size_t i = 0; i < index; ++i) stream += nest_.inputs[i].pieces.size();
    const Value fill = b_.constant({input.element, plan_.lanes}, input.fill);
    Value value = fill;
    for (size_t i = 0; i < input.pieces.size(); ++i) {
      const bool is_missing = needs_no_bounds_ && !plan_.reaches_interior(stream + i);
      const Value otherwise = input.adds && i > 0 ? fill : value;
      const Value piece = is_missing ? otherwise : read_piece(cursors, stream + i, otherwise);
      value = input.adds && i > 0 ? value + piece : piece;
    }
    return value;
  }

  const Target& target_;
  Builder& b_;
  const Nest& nest_;
  const Schedule plan_;
  const std::vector<Axis>& axes_;
  std::vector<Values> strides_;  // For each axis, in bytes.
  Values extents_;
  Cursors starts_;
  std::vector<std::optional<Value>> numbers_;   // Of the inputs that are one, in every lane.
  std::vector<std::optional<Value>> partials_;  // Of the outputs whose reductions are under way.

  // Of the vector being computed.
  Value positions_;
  Mask tail_;
  Mask is_interior_;  // If the nest has code of its own for that.
  bool needs_no_bounds_ = false;
};

}  // namespace

void emit(const Target& target, const Nest& nest) {
  if (!nest.outputs.empty()) NestEmitter(target, nest).run();
}

}  // namespace anf::kernels::ir
