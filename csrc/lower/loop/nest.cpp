#include "lower/loop/nest.h"

#include <algorithm>
#include <cmath>

#include "kernels/ir/elementary.h"

namespace anf::vm::loop {
namespace {

// One loop of the nest. The lists have an entry for each piece that it reads, and then for each
// output.
struct Axis {
  Size extent = 1;
  Shape strides;  // In bytes.
  Shape begin, end;

  bool is_bounded(size_t access) const { return begin[access] != 0 || end[access] != extent; }
  bool has_bounds() const {
    return begin != Shape(begin.size()) || end != Shape(end.size(), extent);
  }
};

// Where the loops that are open have got to in one piece or output.
struct Cursor {
  ir::Value pointer;
  Presence is_inside;
};

using Cursors = std::vector<Cursor>;

double identity_of(Math reduction) {
  if (reduction == Math::Add) return 0;
  return reduction == Math::Maximum ? -INFINITY : INFINITY;
}

int arity_of(Math math) {
  if (math <= Math::Constant) return 0;
  return math == Math::Where ? 3 : math >= Math::Add ? 2 : 1;
}

class NestEmitter {
 public:
  NestEmitter(Frame& frame, const Nest& nest) : frame_(frame), b_(frame.builder), nest_(nest) {}

  void run() {
    frame_.count_work(product_of(nest_.shape));
    axes_.resize(nest_.shape.size());
    for (size_t d = 0; d < axes_.size(); ++d) axes_[d].extent = nest_.shape[d];
    for (const Nest::Input& input : nest_.inputs) {
      first_accesses_.push_back(start_.size());
      if (const auto* array = std::get_if<Array>(&input)) add_accesses(*array);
    }
    first_accesses_.push_back(start_.size());
    for (const Nest::Output& output : nest_.outputs) add_accesses(output.to);
    merge_axes();
    move_best_axis_inside();

    const Size& extent = axes_.back().extent;
    lanes_ = frame_.lanes(nest_.compute);
    lanes_ = static_cast<int>(std::clamp<int64_t>(extent.constant().value_or(lanes_), 1, lanes_));
    is_ragged_ = lanes_ > 1 && !divide_exactly(extent, lanes_);
    for (const Axis& axis : axes_) {
      ir::Values& values = values_.emplace_back();
      for (const Size& stride : axis.strides) values.push_back(frame_.value_of(stride));
      values.push_back(frame_.value_of(axis.extent));
    }
    for (size_t i = 0; i < nest_.outputs.size(); ++i) {
      const Nest::Output& output = nest_.outputs[i];
      if (!is_reduced_outside(i)) continue;
      emit_copy(frame_, b_.constant({nest_.compute}, identity_of(output.reduction)), output.to);
    }
    emit_axis(0, start_);
  }

 private:
  size_t access_of(size_t output) const { return first_accesses_.back() + output; }

  bool is_reduced_along(size_t output, const Axis& axis) const {
    return axis.strides[access_of(output)] == 0 && axis.extent != 1;
  }

  // Such an output is combined with what its memory holds.
  bool is_reduced_outside(size_t output) const {
    return std::any_of(axes_.begin(), axes_.end() - 1,
                       [&](const Axis& axis) { return is_reduced_along(output, axis); });
  }

  void add_accesses(const Array& array) {
    const int64_t missing = std::ssize(axes_) - array.rank();
    for (const Array::Piece& piece : array.pieces) {
      start_.push_back({piece.data, piece.present});
      item_bytes_.push_back(item_bytes(array.dtype));
      for (int64_t d = -missing; d < array.rank(); ++d) {
        Axis& axis = axes_[d + missing];
        const bool is_broadcast = d < 0 || array.sizes[d] == 1;
        axis.strides.push_back(is_broadcast ? 0 : piece.strides[d] * item_bytes_.back());
        axis.begin.push_back(is_broadcast ? 0 : piece.begin[d]);
        const bool is_to_end = is_broadcast || piece.end[d] == array.sizes[d];
        axis.end.push_back(is_to_end ? axis.extent : piece.end[d]);
      }
    }
  }

  static bool can_merge(const Axis& outer, const Axis& inner) {
    const auto follows = [&](const Size& a, const Size& b) {
      return are_same(a, b * inner.extent);
    };
    return !outer.has_bounds() && !inner.has_bounds() &&
           std::ranges::equal(outer.strides, inner.strides, follows);
  }

  // Two axes that every access walks as one become one. There is always an axis left.
  void merge_axes() {
    std::vector<Axis> merged;
    for (Axis& axis : axes_) {
      if (axis.extent == 1) continue;
      if (!merged.empty() && can_merge(merged.back(), axis)) {
        axis.extent = axis.extent * merged.back().extent;
        std::ranges::fill(axis.end, axis.extent);
        merged.pop_back();
      }
      merged.push_back(std::move(axis));
    }
    const size_t count = start_.size();
    if (merged.empty()) merged.push_back({1, Shape(count), Shape(count), Shape(count, 1)});
    axes_ = std::move(merged);
  }

  // The time that one element takes, if vectors lie along this axis.
  double cost_along(const Axis& axis) const {
    const int64_t extent = std::max<int64_t>(axis.extent.hint(), 1);
    const int64_t lanes = std::min<int64_t>(extent, frame_.lanes(nest_.compute));
    const int64_t vectors = (extent + lanes - 1) / lanes;
    int64_t each = std::ssize(nest_.steps.list);
    for (size_t i = 0; i < start_.size(); ++i) {
      each += axis.strides[i] == 0 || axis.strides[i] == item_bytes_[i] ? 1 : 2 * lanes;
    }
    int64_t total = vectors * each;
    constexpr int64_t kSumOfLanes = 8;
    for (size_t i = 0; i < nest_.outputs.size(); ++i)
      total += is_reduced_along(i, axis) ? kSumOfLanes : 0;
    return static_cast<double>(total) / static_cast<double>(extent);
  }

  void move_best_axis_inside() {
    const auto best = std::ranges::min_element(axes_.rbegin(), axes_.rend(), {},
                                               [&](const Axis& axis) { return cost_along(axis); });
    std::rotate(best.base() - 1, best.base(), axes_.end());
  }

  Presence within(const Axis& axis, size_t access, ir::Value index) {
    const auto bound = [&](const Size& size) {
      return index.like(static_cast<double>(size.constant().value()));
    };
    Presence is_inside;
    if (axis.begin[access] != 0) is_inside = bound(axis.begin[access]) <= index;
    if (axis.end[access] != axis.extent)
      is_inside = both(is_inside, index < bound(axis.end[access]));
    return is_inside;
  }

  Cursors advanced(Cursors cursors, size_t level, ir::Value index) {
    for (size_t i = 0; i < cursors.size(); ++i) {
      if (axes_[level].strides[i] == 0) continue;
      cursors[i].pointer = ir::offset(cursors[i].pointer, index * values_[level][i]);
    }
    return cursors;
  }

  void emit_axis(size_t level, const Cursors& cursors) {
    if (level + 1 == axes_.size()) return emit_row(cursors);
    b_.repeat(values_[level].back(), [&](ir::Value index) {
      Cursors inner = advanced(cursors, level, index);
      for (size_t i = 0; i < inner.size(); ++i) {
        inner[i].is_inside = both(inner[i].is_inside, within(axes_[level], i, index));
      }
      emit_axis(level + 1, inner);
    });
  }

  // A reduction along the row keeps a vector of partial results, and combines its lanes at the end.
  void emit_row(const Cursors& cursors) {
    std::vector<size_t> reduced;
    ir::Values partials;
    for (size_t i = 0; i < nest_.outputs.size(); ++i) {
      if (!is_reduced_along(i, axes_.back())) continue;
      reduced.push_back(i);
      partials.push_back(
          b_.constant({nest_.compute, lanes_}, identity_of(nest_.outputs[i].reduction)));
    }
    const auto trip = [&](ir::Value index, ir::Values sums) {
      start_vector(advanced(cursors, axes_.size() - 1, index), index);
      std::vector<ir::Value> results;
      for (const Nest::Output& output : nest_.outputs) results.push_back(step(output.step));
      auto sum = sums.begin();
      for (size_t i = 0; i < results.size(); ++i) {
        if (std::ranges::count(reduced, i) == 0) {
          write(i, {cursors_[access_of(i)].pointer, stride_of(access_of(i)), tail_}, results[i]);
          continue;
        }
        const ir::Value next =
            ir::compute(nest_.outputs[i].reduction, {*sum, convert(results[i], nest_.compute)});
        *sum = tail_ ? select(*tail_, next, *sum) : next;
        ++sum;
      }
      return sums;
    };
    partials = b_.repeat(b_.integer(0), values_.back().back(), lanes_, partials, trip);
    for (size_t n = 0; n < reduced.size(); ++n) {
      const Math math = nest_.outputs[reduced[n]].reduction;
      const auto combine = [math](ir::Value a, ir::Value b) { return ir::compute(math, {a, b}); };
      write(reduced[n], {cursors[access_of(reduced[n])].pointer}, reduce(partials[n], combine));
    }
  }

  void write(size_t index, const ir::Access& access, ir::Value value) {
    const Nest::Output& output = nest_.outputs[index];
    value = convert(value, scalar_of(output.to.dtype));
    if (output.scale != 1) value = value * value.like(output.scale);
    if (is_reduced_outside(index)) {
      value = ir::compute(output.reduction, {ir::load(value.type(), access), value});
    }
    ir::store(access, value);
  }

  std::optional<ir::Value> stride_of(size_t access) const { return values_.back()[access]; }

  void start_vector(Cursors cursors, ir::Value index) {
    cursors_ = std::move(cursors);
    steps_.assign(nest_.steps.list.size(), std::nullopt);
    tail_.reset();
    if (!is_ragged_ && !axes_.back().has_bounds()) return;
    // Ints as wide as the elements give masks that need no conversion.
    const ir::Scalar width = bytes_of(nest_.compute) == 8 ? ir::Scalar::I64 : ir::Scalar::I32;
    const auto spread = [&](ir::Value x) { return splat(convert(x, width), lanes_); };
    positions_ = spread(index) + b_.add(ir::Op::Iota, {width, lanes_}, {});
    if (is_ragged_) tail_ = positions_ < spread(values_.back().back());
  }

  // Outside the piece, the lanes are those of `otherwise`.
  ir::Value read_piece(size_t access, ir::Value otherwise) {
    const Cursor& cursor = cursors_[access];
    const Axis& axis = axes_.back();
    const Presence in_row = axis.is_bounded(access) ? within(axis, access, positions_) : Presence();
    const Presence outer =
        cursor.is_inside ? Presence(splat(*cursor.is_inside, lanes_)) : Presence();
    const Presence mask = both(outer, in_row);
    const ir::Type type = otherwise.type();
    if (axis.strides[access] != 0) {
      return ir::load(type, {cursor.pointer, stride_of(access), both(mask, tail_)}, otherwise);
    }
    const ir::Value one =
        splat(ir::load({type.scalar}, {cursor.pointer, {}, cursor.is_inside}), lanes_);
    return mask ? select(*mask, one, otherwise) : one;
  }

  ir::Value read(size_t input) {
    const auto* array = std::get_if<Array>(&nest_.inputs[input]);
    if (!array) return splat(std::get<ir::Value>(nest_.inputs[input]), lanes_);
    const ir::Value fill = b_.constant({scalar_of(array->dtype), lanes_}, array->fill);
    ir::Value value = fill;
    const size_t first = first_accesses_[input];
    for (size_t i = first; i < first_accesses_[input + 1]; ++i) {
      value = array->adds && i > first ? value + read_piece(i, fill) : read_piece(i, value);
    }
    return value;
  }

  // A step's value keeps the type that it comes in, so that a mask stays one.
  ir::Value step(int index) {
    // Operands come first, so going in order needs no recursion.
    for (int i = 0; i <= index; ++i) {
      if (!steps_[i] && is_needed(i)) steps_[i] = evaluate(nest_.steps.list[i]);
    }
    return steps_[index].value();
  }

  bool is_needed(int index) {
    if (is_needed_.empty()) {
      is_needed_.resize(steps_.size());
      for (const Nest::Output& output : nest_.outputs) is_needed_[output.step] = true;
      for (size_t i = steps_.size(); i-- > 0;) {
        const Step& user = nest_.steps.list[i];
        for (int k = 0; is_needed_[i] && k < arity_of(user.math); ++k)
          is_needed_[user.operands[k]] = true;
      }
    }
    return is_needed_[index];
  }

  ir::Value evaluate(const Step& step) {
    if (step.math == Math::Constant) return b_.constant({nest_.compute, lanes_}, step.constant);
    if (step.math == Math::Load) {
      const ir::Value value = read(step.operands[0]);
      return value.type().scalar == ir::Scalar::Bool ? value : convert(value, nest_.compute);
    }
    ir::Values operands;
    for (int k = 0; k < arity_of(step.math); ++k) {
      const bool is_mask = step.math == Math::Where && k == 0;
      operands.push_back(
          convert(steps_[step.operands[k]].value(), is_mask ? ir::Scalar::Bool : nest_.compute));
    }
    if (step.math == Math::Pow) {
      const Step& exponent = nest_.steps.list[step.operands[1]];
      const auto product = exponent.math == Math::Constant
                               ? ir::power(operands[0], exponent.constant)
                               : std::nullopt;
      if (product) return *product;
      // The C library takes one lane at a time.
      constexpr int64_t kFew = 16;
      if (product_of(nest_.shape).hint() > kFew) throw NoCode("pow of many elements");
    }
    if (!ir::has_code(step.math, nest_.compute)) throw NoCode("erf in float64");
    return ir::compute(step.math, operands);
  }

  Frame& frame_;
  ir::Builder& b_;
  const Nest& nest_;
  std::vector<Axis> axes_;
  Cursors start_;
  Ints item_bytes_;
  std::vector<size_t> first_accesses_;  // Of each input, and then of the outputs.
  std::vector<ir::Values> values_;      // For each axis: its strides, and then its extent.
  std::vector<bool> is_needed_;
  int lanes_ = 1;
  bool is_ragged_ = false;  // The last vector of a row may be short.

  // Of the vector being computed.
  Cursors cursors_;
  std::vector<std::optional<ir::Value>> steps_;
  ir::Value positions_;
  Presence tail_;
};

Nest nest_for(const Array& to) {
  return {to.sizes, to.dtype == DType::Bool ? ir::Scalar::F32 : scalar_of(to.dtype)};
}

}  // namespace

int Nest::add_input(Input input) {
  inputs.push_back(std::move(input));
  return steps.add({Math::Load, {static_cast<int>(inputs.size()) - 1}});
}

void emit(Frame& frame, const Nest& nest) {
  if (!nest.outputs.empty()) NestEmitter(frame, nest).run();
}

void emit_copy(Frame& frame, const Nest::Input& from, const Array& to) {
  Nest nest = nest_for(to);
  nest.outputs.push_back({nest.add_input(from), to});
  emit(frame, nest);
}

void emit_add(Frame& frame, const Array& from, const Array& to) {
  Nest nest = nest_for(to);
  const Step sum{Math::Add, {nest.add_input(to), nest.add_input(from)}};
  nest.outputs.push_back({nest.steps.add(sum), to});
  emit(frame, nest);
}

}  // namespace anf::vm::loop
