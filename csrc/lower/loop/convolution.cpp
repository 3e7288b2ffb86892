// Convolutions of a few channels, which is how many simulators write their stencils.
#include <algorithm>

#include "lower/loop/tensors.h"

namespace anf::vm::loop {
namespace {

// The three passes are one nest, over batch, group, output channel, input channel, then the
// output's place and then the kernel's. Each sums over the dimensions that its result lacks.
class Convolution {
 public:
  // `first` is the position of the operand `stride`.
  static std::optional<Convolution> of(Values& values, const Node* call, size_t first,
                                       const Node* image, const Node* weight) {
    const auto option = [&](size_t i) -> const Type& { return call->operand(first + i)->type; };
    const TensorType* x = image->type.tensor();
    const TensorType* w = weight->type.tensor();
    const Value* is_transposed = option(3).constant();
    const int64_t groups = option(5).integer().value_or(0);
    if (!x || !w || !x->has_sizes() || !w->is_static() || !is_float_or_double(x->dtype) ||
        w->dtype != x->dtype || w->rank() != x->rank() || x->rank() < 3 || groups < 1 ||
        !is_transposed || is_transposed->number() != 0 || w->numel() == 0 ||
        x->sizes[1] != w->sizes[1] * groups || w->sizes[0].hint() % groups != 0) {
      return std::nullopt;
    }
    // With more, ATen's products are quicker.
    constexpr int64_t kMostPairsOfChannels = 16;
    if (w->sizes[0].hint() / groups * w->sizes[1].hint() > kMostPairsOfChannels) return {};
    Convolution found(values, x->sizes[0], groups, w->sizes[0].hint() / groups, w->sizes[1]);
    for (int64_t d = 0; d < x->rank() - 2; ++d) {
      const auto at = [&](size_t i) {
        const auto& list = option(i).elements();
        return list.empty() ? -1
                            : list[std::min<size_t>(d, list.size() - 1)].integer().value_or(-1);
      };
      const Axis axis{x->sizes[d + 2].constant().value_or(0), w->sizes[d + 2].hint(), at(1), at(2)};
      if (at(0) != 1 || axis.size < 1 || axis.padding < 0 || axis.dilation < 1 ||
          axis.results() < 1)
        return std::nullopt;
      found.axes_.push_back(axis);
    }
    return found;
  }

  Shape result_sizes() const {
    Shape sizes = {batch_, groups_ * outputs_};
    for (const Axis& axis : axes_) sizes.emplace_back(axis.results());
    return sizes;
  }

  void forward(const Array& image, const Array& weight, const Array& out) {
    multiply(windows(padded(image, false), kInputs), of_weight(weight), of_places(out, kOutputs));
  }

  void to_weight(const Array& dout, const Array& image, const Array& out) {
    multiply(windows(padded(image, false), kInputs), of_places(dout, kOutputs), of_weight(out));
  }

  // It is the gradient's own convolution, with the kernel reversed.
  void to_image(const Array& dout, Array weight, const Array& out) {
    for (int64_t d = 2; d < weight.rank(); ++d) weight = reversed(values_->frame(), weight, d);
    multiply(windows(padded(dout, true), kOutputs), of_weight(weight), of_places(out, kInputs));
  }

 private:
  struct Axis {
    int64_t reach() const { return (kernel - 1) * dilation; }
    int64_t results() const { return size + 2 * padding - reach(); }

    int64_t size, kernel, padding, dilation;
  };
  enum Channels : uint8_t { kOutputs = 2, kInputs = 3 };  // As dimensions of the nest.
  static constexpr size_t kFirstPlace = 4;

  Convolution(Values& values, Size batch, int64_t groups, int64_t outputs, Size inputs)
      : values_(&values), batch_(batch), groups_(groups), outputs_(outputs), inputs_(inputs) {}

  Array padded(Array array, bool is_gradient) {
    for (int64_t d = 2; const Axis& axis : axes_) {
      const int64_t width = is_gradient ? axis.reach() - axis.padding : axis.padding;
      array = window(values_->frame(), array, d, -width, array.sizes[d].hint() + 2 * width);
      ++d;
    }
    return array.is_plain() ? array : values_->copy_of(array);
  }

  // These give a plain array the nest's rank.
  Array spread(const Array& array, const std::function<void(Shape&, Shape&)>& fill) const {
    Shape sizes(kFirstPlace + 2 * axes_.size(), 1);
    Shape strides(sizes.size());
    fill(sizes, strides);
    return viewed(values_->frame(), array, {array.dtype, c10::kCPU, sizes, strides}, 0);
  }

  Array of_places(const Array& array, Channels channels) const {
    return spread(array, [&](Shape& sizes, Shape& strides) {
      const Shape& from = array.strides();
      sizes[0] = batch_;
      strides[0] = from[0];
      sizes[channels] = channels == kOutputs ? outputs_ : inputs_;
      strides[channels] = from[1];
      sizes[1] = groups_;
      strides[1] = from[1] * sizes[channels];
      std::copy(array.sizes.begin() + 2, array.sizes.end(), sizes.begin() + kFirstPlace);
      std::copy(from.begin() + 2, from.end(), strides.begin() + kFirstPlace);
    });
  }

  Array windows(const Array& array, Channels channels) const {
    const Array places = of_places(array, channels);
    return spread(array, [&](Shape& sizes, Shape& strides) {
      sizes = places.sizes;
      strides = places.strides();
      for (size_t d = kFirstPlace; const Axis& axis : axes_) {
        sizes[d] = sizes[d] - axis.reach();
        sizes[d + axes_.size()] = axis.kernel;
        strides[d + axes_.size()] = strides[d] * axis.dilation;
        ++d;
      }
    });
  }

  Array of_weight(const Array& weight) const {
    return spread(weight, [&](Shape& sizes, Shape& strides) {
      const Shape& from = weight.strides();
      const auto count = std::ssize(axes_);
      std::ranges::copy(Shape{groups_, outputs_, inputs_}, sizes.begin() + 1);
      std::ranges::copy(Shape{from[0] * outputs_, from[0], from[1]}, strides.begin() + 1);
      std::copy(weight.sizes.begin() + 2, weight.sizes.end(), sizes.end() - count);
      std::copy(from.begin() + 2, from.end(), strides.end() - count);
    });
  }

  void multiply(const Array& windows, const Array& other, const Array& out) const {
    Nest nest{windows.sizes, scalar_of(out.dtype)};
    nest.shape[kOutputs] = outputs_;
    nest.shape[kInputs] = inputs_;
    nest.is_product = true;
    const Step product{Math::Mul, {nest.add_input(windows), nest.add_input(other)}};
    nest.outputs.push_back({nest.steps.add(product), out});
    emit(values_->frame(), nest);
  }

  Values* values_;
  Size batch_;
  int64_t groups_, outputs_;  // Channels are counted within a group.
  Size inputs_;
  std::vector<Axis> axes_;
};

// A bias, as it is broadcast to the result.
Array along_channels(Array bias, int64_t rank) {
  bias = unsqueezed(bias, 0);
  while (bias.rank() < rank) bias = unsqueezed(bias, bias.rank());
  return bias;
}

bool emit_forward(Values& values, const Node* call) {
  auto convolution = Convolution::of(values, call, 3, call->operand(0), call->operand(1));
  const Node* bias = call->operand(2);
  const TensorType* type = call->type.tensor();
  if (!convolution || !type || type->sizes != convolution->result_sizes()) return false;
  const Array image = values.plain(call->operand(0));
  const Array weight = values.plain(call->operand(1));
  const auto offsets = bias->type.tensor() ? std::optional(values.plain(bias)) : std::nullopt;
  if (offsets && (offsets->sizes != Shape{type->sizes[1]} || offsets->dtype != type->dtype))
    return false;
  Array out = values.output_for(call);
  convolution->forward(image, weight, out);
  if (offsets) emit_add(values.frame(), along_channels(*offsets, out.rank()), out);
  out.present = both(both(image.present, weight.present), offsets ? offsets->present : Presence());
  values.define(call, out);
  return true;
}

bool emit_backward(Values& values, const Node* call) {
  auto convolution = Convolution::of(values, call, 4, call->operand(1), call->operand(2));
  const TensorType* type = call->operand(0)->type.tensor();
  if (!convolution || !type || type->sizes != convolution->result_sizes() ||
      type->dtype != call->operand(1)->type.tensor()->dtype || !call->type.is(Kind::Tuple)) {
    return false;
  }
  const Array dout = values.plain(call->operand(0));
  const Array image = values.plain(call->operand(1));
  const Array weight = values.plain(call->operand(2));
  const std::array sizes = {image.sizes, weight.sizes, Shape{dout.sizes[1]}};
  Item results;
  for (size_t i = 0; i < sizes.size(); ++i) {
    Item& result = results.elements.emplace_back();
    if (!call->type.elements().at(i).tensor()) continue;
    Array out = values.scratch(TensorType::dense(dout.dtype, c10::kCPU, sizes[i]));
    if (i == 0) convolution->to_image(dout, weight, out);
    if (i == 1) convolution->to_weight(dout, image, out);
    if (i == 2) {
      Nest nest{dout.sizes, scalar_of(dout.dtype)};
      nest.outputs.push_back({nest.add_input(dout), along_channels(out, dout.rank())});
      emit(values.frame(), nest);
    }
    out.present = both(dout.present, both(image.present, weight.present));
    result.array = std::move(out);
  }
  values.define(call, std::move(results));
  return true;
}

}  // namespace

bool emit_convolution(Values& values, const Node* call) {
  if (call->calls("convolution")) return emit_forward(values, call);
  return call->calls("convolution_backward") && emit_backward(values, call);
}

}  // namespace anf::vm::loop
