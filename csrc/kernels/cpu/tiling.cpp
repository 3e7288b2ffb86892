#include "kernels/cpu/tiling.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "kernels/cpu/routines.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace {

constexpr int64_t kCachedSums = 8192;  // A larger accumulator is worth reordering the loops for.

std::vector<Dimension> dimensions_of(const Region& region) {
  std::vector<Dimension> dimensions;
  for (size_t d = 0; d < region.shape.size(); ++d) {
    if (region.shape[d] == 1) continue;
    Dimension& dimension = dimensions.emplace_back(Dimension{region.shape[d], {}});
    for (const Access& input : region.inputs) dimension.strides.push_back(input.strides[d]);
    for (const Output& out : region.outputs) dimension.strides.push_back(out.access.strides[d]);
  }
  return dimensions;
}

// Positive if more operands would have `a` inside `b` than outside it.
int votes_for_inside(const Dimension& a, const Dimension& b) {
  int votes = 0;
  for (size_t i = 0; i < a.strides.size(); ++i) {
    if (a.strides[i] == 0 || b.strides[i] == 0 || a.strides[i] == b.strides[i]) continue;
    votes += a.strides[i] < b.strides[i] ? 1 : -1;
  }
  return votes;
}

// An insertion sort, because votes are not the strict weak order that std::sort needs.
void sort_by_strides(std::vector<Dimension>& dimensions) {
  for (size_t i = 1; i < dimensions.size(); ++i) {
    for (size_t j = i; j > 0 && votes_for_inside(dimensions[j - 1], dimensions[j]) > 0; --j) {
      std::swap(dimensions[j - 1], dimensions[j]);
    }
  }
}

std::vector<Dimension> coalesce(const std::vector<Dimension>& dimensions) {
  std::vector<Dimension> merged;
  for (Dimension inner : dimensions) {
    const auto continues = [&](int64_t outside, int64_t in) { return outside == in * inner.size; };
    if (!merged.empty() && std::ranges::equal(merged.back().strides, inner.strides, continues)) {
      inner.size *= merged.back().size;
      merged.pop_back();
    }
    merged.push_back(std::move(inner));
  }
  return merged;
}

// An operand that is dense along an outer dimension would use one element of each cache line in a
// tile. So that dimension moves inward, next to a narrow strip of the innermost one.
void block_transposes(std::vector<Dimension>& dimensions) {
  Dimension strip = dimensions.back();
  const auto is_transposed = [&](const Dimension& outer) {
    for (size_t i = 0; i < strip.strides.size(); ++i) {
      if (outer.size >= 8 && outer.strides[i] == 1 && strip.strides[i] >= 8) return true;
    }
    return false;
  };
  const auto dense = std::ranges::find_if(dimensions, is_transposed);
  if (dense == dimensions.end()) return;
  int64_t width = std::min<int64_t>(strip.size, 48);
  while (strip.size % width != 0) --width;
  if (width < 8) return;
  std::rotate(dense, dense + 1, dimensions.end());
  const auto strips = dimensions.end() - 2;
  strips->size /= width;
  for (int64_t& stride : strips->strides) stride *= width;
  if (strips->size == 1) dimensions.erase(strips);
  strip.size = width;
  dimensions.push_back(std::move(strip));
}

// Moves inner loops into the tile: whole while they fit, and then a part of one more.
void fill_tile(Tiling& tiling, int64_t capacity, int64_t lanes) {
  int64_t covered = 1;
  while (!tiling.loops.empty() && 2 * covered <= capacity) {
    Dimension& loop = tiling.loops.back();
    Dimension& part = *tiling.tile.insert(tiling.tile.begin(), loop);
    const int64_t most = capacity / covered;
    if (loop.size <= most) {
      covered *= loop.size;
      tiling.last_size = loop.size;
      tiling.loops.pop_back();
      continue;
    }
    // A tile of whole vectors can be read and written in place.
    const int64_t unit = lanes / std::gcd(lanes, covered);
    part.size = most < unit ? most : most / unit * unit;
    const int64_t rounds = divide_up(loop.size, part.size);
    tiling.last_size = loop.size - (rounds - 1) * part.size;
    tiling.cut = tiling.loops.size() - 1;
    loop.size = rounds;
    for (int64_t& stride : loop.strides) stride *= part.size;
    return;
  }
}

void form_groups(Tiling& tiling) {
  std::vector<Dimension>& loops = tiling.loops;
  const auto all_sums = [&](auto holds) { return std::ranges::all_of(tiling.accumulated, holds); };
  const auto separates = [&](const Dimension& loop) {
    return all_sums([&](size_t sum) { return loop.strides[sum] != 0; });
  };
  tiling.group_loops = std::ranges::find_if_not(loops, separates) - loops.begin();
  const auto is_cached = [&](size_t sum) {
    return element_count(accumulator_dimensions(tiling, sum, false)) <= kCachedSums;
  };
  if (all_sums(is_cached)) return;

  const auto whole_end = loops.end() - (tiling.cut ? 1 : 0);
  const auto inner = std::stable_partition(loops.begin(), whole_end, separates);
  tiling.group_loops = inner - loops.begin();
  // A short last tile would leave gaps in an accumulator that spans other loops.
  const auto is_one_tile = [&](size_t sum) { return kept_by(sum, {inner, whole_end}).empty(); };
  if (tiling.cut && separates(loops.back()) && all_sums(is_one_tile)) {
    std::rotate(inner, whole_end, loops.end());
    tiling.cut = tiling.group_loops++;
  }
}

}  // namespace

Tiling tile_region(const Region& region, int64_t tile_bytes, int64_t lanes) {
  const size_t operands = region.inputs.size() + region.outputs.size();
  std::vector<Dimension> dimensions = dimensions_of(region);
  if (dimensions.empty()) {
    dimensions.push_back({1, std::vector<int64_t>(region.inputs.size(), 0)});
    dimensions[0].strides.resize(operands, 1);
  }
  sort_by_strides(dimensions);

  Tiling tiling;
  tiling.loops = coalesce(dimensions);
  const int64_t capacity = tile_bytes / element_bytes(region.compute);
  if (element_count(tiling.loops) > capacity) block_transposes(tiling.loops);
  fill_tile(tiling, capacity, lanes);
  for (size_t output = region.inputs.size(); output < operands; ++output) {
    if (kept_by(output, tiling.loops).size() < tiling.loops.size()) {
      tiling.accumulated.push_back(output);
    }
  }
  if (!tiling.accumulated.empty()) form_groups(tiling);
  return tiling;
}

int64_t element_count(std::span<const Dimension> dimensions) {
  int64_t count = 1;
  for (const Dimension& dimension : dimensions) count *= dimension.size;
  return count;
}

std::vector<Dimension> kept_by(size_t operand, std::span<const Dimension> dimensions) {
  std::vector<Dimension> kept;
  for (const Dimension& dimension : dimensions) {
    if (dimension.strides[operand] != 0) kept.push_back(dimension);
  }
  return kept;
}

Layout layout_of(size_t operand, std::span<const Dimension> dimensions) {
  Layout layout{.length = 1, .stride = 1, .starts = {0}};
  for (size_t d = dimensions.size(); d-- > 0;) {
    const int64_t size = dimensions[d].size;
    const int64_t stride = dimensions[d].strides[operand];
    if (layout.length == 1) layout.stride = stride;
    const size_t runs = layout.starts.size();
    if (runs == 1 && stride == layout.length * layout.stride) {
      layout.length *= size;
      continue;
    }
    for (int64_t i = 1; i < size; ++i) {
      for (size_t run = 0; run < runs; ++run) {
        layout.starts.push_back(layout.starts[run] + i * stride);
      }
    }
  }
  const auto is_gap = [](int64_t a, int64_t b) { return b != a + 1; };
  layout.transposed = std::ranges::adjacent_find(layout.starts, is_gap) == layout.starts.end();
  return layout;
}

bool find_windows(Layout& layout, int64_t lanes, int64_t element_bytes) {
  if (layout.length >= lanes && layout.stride <= 1) return false;
  const int64_t count = layout.length * std::ssize(layout.starts);
  const int64_t words = element_bytes / 4;
  std::map<std::vector<int32_t>, int32_t> known;  // Patterns repeat.
  for (int64_t first = 0; first < count; first += lanes) {
    std::vector<int64_t> places;
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const int64_t i = std::min(first + lane, count - 1);
      places.push_back(layout.starts[i / layout.length] + i % layout.length * layout.stride);
    }
    const auto [low, high] = std::ranges::minmax(places);
    if (high - low >= 2 * lanes || high > INT32_MAX) return false;
    std::vector<int32_t> choice;
    for (const int64_t place : places) {
      for (int64_t word = 0; word < words; ++word) choice.push_back((place - low) * words + word);
    }
    const auto [entry, is_new] = known.try_emplace(choice, layout.choices.size());
    if (is_new) layout.choices.insert(layout.choices.end(), choice.begin(), choice.end());
    layout.windows.push_back(
        {static_cast<int32_t>(low), static_cast<int32_t>(high - low + 1), entry->second});
  }
  return true;
}

std::vector<Dimension> accumulator_dimensions(const Tiling& tiling, size_t operand, bool last) {
  std::vector<Dimension> dimensions;
  std::vector<Dimension> tile = tiling.tile;
  if (last) tile[0].size = tiling.last_size;
  for (size_t d = tiling.group_loops; d < tiling.loops.size(); ++d) {
    if (d == tiling.cut) {
      tile[0].size = (tiling.loops[d].size - 1) * tiling.tile[0].size + tiling.last_size;
    } else {
      dimensions.push_back(tiling.loops[d]);
    }
  }
  dimensions.insert(dimensions.end(), tile.begin(), tile.end());
  return kept_by(operand, dimensions);
}

}  // namespace anf::kernels::cpu
