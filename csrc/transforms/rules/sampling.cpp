// grid_sample: each point is a sum over the pixels around it, its taps. A tap's weight is a product
// of one factor for each axis.
#include "transforms/rules/sampling.h"

#include <array>

#include "transforms/rules/backward.h"

namespace anf::rules {
namespace {

enum Interpolation { kLinear, kNearest, kCubic };
enum Padding { kZeros, kBorder, kReflection };

// A position in pixels, and its derivative in the grid's coordinate.
struct Position {
  Expr value;
  Expr slope;
};

Position reflected(const Position& x, const Expr& size, bool align_corners) {
  const double start = align_corners ? 0 : -0.5;
  const Expr span = nonzero_or_one(align_corners ? size - 1 : size);
  const Expr offset = x.value - start;
  const Expr folded = offset - ((offset / span + 1) / 2).call("floor") * (2 * span);
  const Expr backwards = folded < 0;
  return {where(backwards, -folded, folded) + start,
          x.slope * where(backwards, -1, full(List(), 1, folded))};
}

// Brings a position outside the image back into it.
Position with_padding(Bprop& g, Position x, const Expr& size) {
  const int64_t mode = g["padding_mode"].integer();
  if (mode == kZeros) return x;
  if (mode == kReflection) x = reflected(x, size, g["align_corners"].boolean());
  const Expr inside = call("logical_and", {x.value > 0, x.value < size - 1});
  return {where(inside, x.value, x.value.call("detach").call("clamp", {0, size - 1})),
          cast(inside, x.value.dtype()) * x.slope};
}

// The weight of a tap at this distance, then its first and second derivatives.
std::array<Expr, 3> falloff(bool is_cubic, const Expr& u, const Expr& is_near) {
  if (!is_cubic) return {1 - u, full(List(), -1, u), zeros(List(), u)};
  constexpr double kA = -0.75;  // Of Keys' kernel.
  return {where(is_near, ((kA + 2) * u - (kA + 3)) * u * u + 1, kA * (((u - 5) * u + 8) * u - 4)),
          where(is_near, (3 * (kA + 2) * u - 2 * (kA + 3)) * u, kA * ((3 * u - 10) * u + 8)),
          where(is_near, 6 * (kA + 2) * u - 2 * (kA + 3), kA * (6 * u - 10))};
}

// The taps along one axis. Its tensors broadcast to (batch, point, one dimension for each axis).
struct Axis {
  Expr size;
  Expr pixels;
  std::array<Expr, 3> factor;  // With its derivatives in the coordinate.
};

Axis make_axis(Bprop& g, const Expr& coordinate, int64_t axis) {
  const bool is_cubic = g["interpolation_mode"].integer() == kCubic;
  const Expr size = g["input"].size(-1 - axis);
  const bool align_corners = g["align_corners"].boolean();
  const Expr scale = (align_corners ? size - 1 : size) / 2;
  Position x = {(coordinate + 1) * scale - (align_corners ? 0 : 0.5), scale};
  // Linear interpolation pads the point, and cubic interpolation its taps.
  if (!is_cubic) x = with_padding(g, x, size);

  List along(coordinate.rank(), 1);
  along[2 + axis] = is_cubic ? 4 : 2;
  const Expr count = g.constant(along[2 + axis]);
  const Expr offsets =
      reshape(call("arange", {count, coordinate.dtype(), None{}, coordinate.device()}), along) -
      (is_cubic ? 1 : 0);
  const Expr taps = x.value.call("floor").call("detach") + offsets;
  const Expr side = (0.5 - offsets).call("sign");
  const auto weight = falloff(is_cubic, (x.value - taps) * side, (offsets - 0.5).call("abs") < 1);

  const Expr pixels = is_cubic ? with_padding(g, {taps, scale}, size).value : taps;
  const Expr exists = cast(call("logical_and", {pixels >= 0, pixels < size}), pixels.dtype());
  const Expr slope = side * x.slope;
  return {size,
          cast(pixels.call("round"), DType::Long).call("clamp", {0, size - 1}),
          {exists * weight[0], exists * weight[1] * slope, exists * weight[2] * slope * slope}};
}

// The terms of the kernel's rule that come from its second result, the gradient of the grid. They
// are the gradients of <grad_output, the change in the samples when the grid moves by dout[1]>.
std::vector<Expr> moved_grid_terms(Bprop& g) {
  const Expr grid = widened(g["grid"]);
  const Expr input = widened(g["input"]);
  const int64_t dims = grid.rank() - 2;
  const Expr batch = input.size(0);
  const Expr channels = input.size(1);
  Expr points = g.constant(1);
  for (int64_t d = 1; d <= dims; ++d) points = points * grid.size(d);
  List per_point(dims + 2, 1);
  per_point[0] = batch;
  per_point[1] = points;
  const auto component = [&](const Expr& x, int64_t axis) {
    return reshape(x.call("select.int", {-1, axis}), per_point);
  };

  std::vector<Axis> axes;
  Expr pixels = g.constant(0);
  Expr area = g.constant(1);
  Expr taps = g.constant(1);
  for (int64_t d = 0; d < dims; ++d) {
    const Axis& axis = axes.emplace_back(make_axis(g, component(grid, d), d));
    pixels = pixels + axis.pixels * area;
    area = area * axis.size;
    taps = taps * axis.pixels.size(2 + d);
  }

  // The change in the weights, differentiated once more along `again` if that is an axis.
  const auto change = [&](int64_t again) {
    Expr total = g.absent();
    for (int64_t moved = 0; moved < dims; ++moved) {
      Expr term = component(widened(g.dout[1]), moved);
      for (int64_t d = 0; d < dims; ++d) term = term * axes[d].factor[(d == moved) + (d == again)];
      total = accumulate(total, term);
    }
    return reshape(total, List{batch, 1, points, taps});
  };

  const List all_taps = {batch, channels, points * taps};
  const Expr index = expand(reshape(pixels, List{batch, 1, points * taps}), all_taps);
  const Expr image = reshape(input, List{batch, channels, area});
  const Expr values =
      reshape(image.call("gather", {2, index}), List{batch, channels, points, taps});
  const Expr dy = reshape(widened(g["grad_output"]), List{batch, channels, points, 1});
  const Expr dweights = change(-1);
  const Expr per_tap = sum(dy * values, {1}, true);
  List dgrid;
  for (int64_t d = 0; d < dims; ++d) dgrid.emplace_back(sum(change(d) * per_tap, {3}, true));
  return {sum(dweights * values, {3}),
          zeros_like(image).call("scatter_add", {2, index, reshape(dweights * dy, all_taps)}),
          call("cat", {dgrid, 3})};
}

void define_sampler(Registry& rules, const std::string& name) {
  static const Rule::Names kInputs = {"input", "grid"};
  static const Rule::Names kKernelInputs = {"grad_output", "input", "grid"};
  rules.define(name).wrt_all(kInputs, [name](Bprop& g) {
    return leading(call_like(g, name + "_backward",
                             {{"grad_output", g.dout}, {"output_mask", output_mask(g, kInputs)}}),
                   2);
  });
  rules.define(name + "_backward").wrt_all(kKernelInputs, [name](Bprop& g) {
    const std::vector mask = {false, true};
    std::vector<Expr> gradients = {
        call_like(g, name, {{"input", g.dout[0]}}), g.absent(),
        call_like(g, g.primitive.name, {{"input", g.dout[0]}, {"output_mask", mask}})[1]};
    if (g.dout[1].is_zero() || g["interpolation_mode"].integer() == kNearest) return gradients;
    const std::vector<Expr> terms = moved_grid_terms(g);
    for (size_t i = 0; i < terms.size(); ++i) {
      const Expr like = g[kKernelInputs[i]];
      gradients[i] = accumulate(gradients[i], cast(reshape(terms[i], like.sizes()), like.dtype()));
    }
    return gradients;
  });
}

}  // namespace

void define_sampling(Registry& rules) {
  define_sampler(rules, "grid_sampler_2d");
  define_sampler(rules, "grid_sampler_3d");
}

}  // namespace anf::rules
