#include "kernels/ir/schedule.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace anf::kernels::ir {
namespace {

constexpr int64_t kFunction = 24, kQuotient = 8;  // Weights.

int64_t weight_of(Math math) {
  if (math <= Math::Constant) return 0;
  if ((math >= Math::Exp && math <= Math::Cos) || !library_name(math).empty()) return kFunction;
  return math == Math::Div || (math >= Math::Sqrt && math <= Math::Reciprocal) ? kQuotient : 1;
}

int64_t likely(const Size& extent) { return std::max<int64_t>(extent.hint(), 1); }

}  // namespace

Schedule::Schedule(const Nest& nest, int vector_bytes)
    : outputs_(nest.outputs.size()),
      full_lanes_(vector_bytes / static_cast<int>(bytes_of(nest.compute))) {
  for (const Step& step : nest.steps) weight += weight_of(step.math);
  for (const Nest::Input& input : nest.inputs) {
    for (const Nest::Stream& piece : input.pieces) streams.push_back(&piece);
  }
  for (const Nest::Output& output : nest.outputs) streams.push_back(&output.to);
  for (size_t d = 0; d < nest.shape.size(); ++d) {
    if (nest.shape[d] == 1) continue;
    Axis& axis = axes.emplace_back(Axis{nest.shape[d]});
    for (const Nest::Stream* stream : streams) {
      axis.strides.push_back(stream->strides[d]);
      axis.begin.push_back(stream->begin.empty() ? 0 : stream->begin[d]);
      axis.end.push_back(stream->end.empty() ? axis.extent : stream->end[d]);
    }
  }
  sort_axes();
  merge_axes();
  const auto best = std::ranges::min_element(axes.rbegin(), axes.rend(), {},
                                             [&](const Axis& axis) { return cycles_along(axis); });
  std::rotate(best.base() - 1, best.base(), axes.end());
  lanes = static_cast<int>(
      std::clamp<int64_t>(axes.back().extent.constant().value_or(full_lanes_), 1, full_lanes_));
  if (waits_on_itself()) lanes *= 2;
  vector_level = axes.size() - 1;
  move_sums_inside();
  has_interior = std::ranges::any_of(axes, &Axis::has_bounds) && is_mostly_interior();
}

// An elementary function is a long chain of steps, each of which waits for the last. The processor
// can't look far enough ahead to start on the next vector, unless two are written side by side.
bool Schedule::waits_on_itself() const {
  constexpr int64_t kLeastVectors = 32;  // That repay twice the code.
  const Axis& axis = axes.back();
  int64_t elements = 1;
  for (const Axis& each : axes) elements *= likely(each.extent);
  const int64_t pair = int64_t{2} * full_lanes_;
  const auto is_dense = [](const Size& stride) { return stride == 0 || stride == 1; };
  return weight >= kFunction && lanes > 1 && elements >= kLeastVectors * lanes &&
         !axis.has_bounds() && std::ranges::all_of(axis.strides, is_dense) &&
         (divide_exactly(axis.extent, pair) || likely(axis.extent) >= 8 * pair);
}

std::pair<int64_t, int64_t> Axis::interior() const {
  std::set<int64_t> cuts = {0, extent.hint()};
  for (const Shape* bounds : {&begin, &end}) {
    for (const Size& bound : *bounds) cuts.insert(bound.hint());
  }
  std::pair<int64_t, int64_t> longest;
  for (int64_t first = 0; const int64_t last : cuts) {
    if (last - first > longest.second - longest.first) longest = {first, last};
    first = last;
  }
  return longest;
}

bool Schedule::is_mostly_interior() const {
  constexpr double kLeastShare = 0.4;
  double share = 1;
  for (size_t level = 0; level < axes.size(); ++level) {
    const Axis& axis = axes[level];
    if (!axis.has_bounds()) continue;
    if (!axis.extent.constant()) return false;
    const int64_t step = level == vector_level ? lanes : 1;
    const auto [first, last] = axis.interior();
    const int64_t trips = (likely(axis.extent) + step - 1) / step;
    const int64_t inside = std::max<int64_t>(last / step - (first + step - 1) / step, 0);
    share *= static_cast<double>(inside) / static_cast<double>(trips);
  }
  return share >= kLeastShare;
}

bool Schedule::reaches_interior(size_t stream) const {
  return std::ranges::all_of(axes, [&](const Axis& axis) {
    if (!axis.is_bounded(stream)) return true;
    const auto [first, last] = axis.interior();
    return axis.begin[stream].hint() <= first && axis.end[stream].hint() >= last;
  });
}

bool Schedule::is_streamed(size_t stream) const {
  // Far less than a cache holds, since a loop's saved values are each small, and together large.
  constexpr int64_t kLeastBytes = 16'384;
  if (vector_level + 1 != axes.size()) return false;
  int64_t elements = 1;
  for (const Axis& axis : std::views::reverse(axes)) {
    if (axis.strides[stream].hint() != elements) break;
    elements *= likely(axis.extent);
  }
  return elements * bytes_of(streams[stream]->element) >= kLeastBytes;
}

// So that memory is walked in order, as far as the streams agree on one.
void Schedule::sort_axes() {
  const auto reach = [](const Axis& axis) {
    int64_t sum = 0;
    for (const Size& stride : axis.strides) sum += std::abs(stride.hint());
    return sum;
  };
  std::ranges::stable_sort(axes, std::greater(), reach);
}

// Two axes that every stream walks as one become one.
void Schedule::merge_axes() {
  const auto can_merge = [](const Axis& outer, const Axis& inner) {
    const auto follows = [&](const Size& a, const Size& b) {
      return are_same(a, b * inner.extent);
    };
    return !outer.has_bounds() && !inner.has_bounds() &&
           !(outer.extent * inner.extent).is_unknown() &&
           std::ranges::equal(outer.strides, inner.strides, follows);
  };
  std::vector<Axis> merged;
  for (Axis& axis : axes) {
    if (!merged.empty() && can_merge(merged.back(), axis)) {
      axis.extent = axis.extent * merged.back().extent;
      std::ranges::fill(axis.end, axis.extent);
      merged.pop_back();
    }
    merged.push_back(std::move(axis));
  }
  const size_t count = streams.size();
  if (merged.empty()) merged.push_back({1, Shape(count), Shape(count), Shape(count, 1)});
  axes = std::move(merged);
}

// For each element, if vectors lie along this axis.
double Schedule::cycles_along(const Axis& axis) const {
  constexpr int64_t kSumOfLanes = 10, kStartOfRow = 2, kInstructionsPerCycle = 2;
  const int64_t extent = likely(axis.extent);
  const int64_t used = std::min<int64_t>(extent, full_lanes_);
  int64_t each = weight + 1;
  for (const Size& stride : axis.strides) {
    // A short vector is moved in parts, or under a mask.
    each += stride == 0                 ? 1
            : stride == -1              ? 3
            : stride != 1               ? 3 * used
            : extent % full_lanes_ == 0 ? 1
                                        : 2;
  }
  int64_t total = (extent + used - 1) / used * each + kStartOfRow;
  for (size_t i = 0; i < outputs_; ++i) total += is_reduced_along(i, axis) ? kSumOfLanes : 0;
  return static_cast<double>(total) / static_cast<double>(extent * kInstructionsPerCycle);
}

// A sum over a loop inside the vectors' own stays in a register. That walks memory out of order, so
// the loop must be short or the memory cached.
void Schedule::move_sums_inside() {
  constexpr int64_t kCachedElements = 16'384;
  int64_t elements = 1;
  for (const Axis& axis : axes) elements *= likely(axis.extent);
  int64_t inside = 1;
  for (size_t level = vector_level; level-- > 0;) {
    bool gains = false;
    bool loses = false;
    for (size_t i = 0; i < outputs_; ++i) {
      const bool is_summed = is_reduced_along(i, axes[level]);
      const bool is_across_lanes = is_reduced_along(i, axes[vector_level]);
      gains |= is_summed && register_level(i) > level + 1;
      loses |= !is_summed && is_across_lanes;
    }
    const int64_t trips = inside * likely(axes[level].extent);
    if (!gains || loses || (trips > kMostSingleTerms && elements > kCachedElements)) continue;
    inside = trips;
    const auto at = [&](size_t i) { return axes.begin() + static_cast<ptrdiff_t>(i); };
    std::rotate(at(level), at(level + 1), at(vector_level + 1));
    --vector_level;
  }
}

size_t Schedule::register_level(size_t output) const {
  size_t level = axes.size();
  while (level > 0 && is_reduced_along(output, axes[level - 1])) --level;
  return level;
}

Size Schedule::visits(size_t output) const {
  Size count = 1;
  for (size_t level = 0; level < register_level(output); ++level) {
    if (is_reduced_along(output, axes[level])) count = count * axes[level].extent;
  }
  return count;
}

double Schedule::cycles() const {
  double total = cycles_along(axes[vector_level]);
  for (const Axis& axis : axes) total *= static_cast<double>(likely(axis.extent));
  return total;
}

}  // namespace anf::kernels::ir
