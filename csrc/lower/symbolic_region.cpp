#include "lower/symbolic_region.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "kernels/cpu/any_rows.h"
#include "kernels/cpu/cpu.h"
#include "lower/devices.h"

namespace anf::vm {
namespace {

bool has_symbolic_stride(const RegionGeometry& geometry, size_t dim) {
  return std::ranges::any_of(geometry.strides,
                             [&](const Shape& x) { return x[dim].is_symbolic(); });
}

// A dimension with a symbolic stride often just continues another, as b does t in [b, t, 64]. Then
// the two are one, and that stride is gone.
bool merge_two_dimensions(RegionGeometry& geometry) {
  Shape& sizes = geometry.sizes;
  for (size_t outer = 0; outer < sizes.size(); ++outer) {
    for (size_t inner = 0; inner < sizes.size() && has_symbolic_stride(geometry, outer); ++inner) {
      const auto continues = [&](const Shape& x) { return x[outer] == x[inner] * sizes[inner]; };
      if (inner == outer) continue;
      if (sizes[outer] != 1 && !std::ranges::all_of(geometry.strides, continues)) continue;
      sizes[inner] = sizes[inner] * sizes[outer];
      sizes.erase(sizes.begin() + static_cast<ptrdiff_t>(outer));
      for (Shape& x : geometry.strides) x.erase(x.begin() + static_cast<ptrdiff_t>(outer));
      return true;
    }
  }
  return false;
}

// If one size is all that has symbols, moves its dimension to the front.
bool put_rows_first(RegionGeometry& geometry) {
  Shape& sizes = geometry.sizes;
  if (std::ranges::count_if(sizes, &Size::is_symbolic) != 1) return false;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (has_symbolic_stride(geometry, d)) return false;
  }
  const auto rows = std::ranges::find_if(sizes, &Size::is_symbolic) - sizes.begin();
  const auto move = [&](Shape& x) {
    std::rotate(x.begin(), x.begin() + rows, x.begin() + rows + 1);
  };
  move(sizes);
  std::ranges::for_each(geometry.strides, move);
  return true;
}

kernels::Region placed(kernels::Region region, const RegionGeometry& geometry,
                       SymbolValues values = {}) {
  region.shape = evaluate(geometry.sizes, values);
  auto strides = geometry.strides.begin();
  for (kernels::Access& input : region.inputs) input.strides = evaluate(*strides++, values);
  for (kernels::Output& out : region.outputs) out.access.strides = evaluate(*strides++, values);
  return region;
}

// With several symbolic extents, or a symbolic stride, the tiles are chosen on entry.
class TiledOnEntry {
 public:
  TiledOnEntry(kernels::Region region, RegionGeometry geometry)
      : region_(std::move(region)), geometry_(std::move(geometry)) {
    std::vector<Symbol> symbols;
    for (const Size& size : geometry_.sizes) size.list_symbols(symbols);
    for (const Shape& strides : geometry_.strides) {
      for (const Size& stride : strides) stride.list_symbols(symbols);
    }
    for (const Symbol& symbol : symbols) symbols_.emplace_back(symbol);
  }

  std::shared_ptr<const kernels::Kernel> kernel_at(SymbolValues values) {
    constexpr size_t kMostKept = 64;
    const Ints key = evaluate(symbols_, values);
    const std::scoped_lock lock(mutex_);
    if (kernels_.size() >= kMostKept && !kernels_.contains(key)) kernels_.erase(kernels_.begin());
    std::shared_ptr<const kernels::Kernel>& kernel = kernels_[key];
    if (!kernel) kernel = kernels::cpu::prepare(placed(region_, geometry_, values));
    return kernel;
  }

 private:
  kernels::Region region_;
  RegionGeometry geometry_;
  Shape symbols_;
  std::mutex mutex_;
  std::map<Ints, std::shared_ptr<const kernels::Kernel>> kernels_;
};

class KernelWithRows final : public kernels::Kernel {
 public:
  KernelWithRows(const kernels::KernelOfRows& kernel, int64_t rows)
      : kernel_(kernel), rows_(rows) {}
  void run(void* const* pointers) const override { kernel_.run(pointers, rows_); }

 private:
  const kernels::KernelOfRows& kernel_;  // The bytecode holds it.
  int64_t rows_;
};

}  // namespace

KernelMaker with_rows(std::shared_ptr<const kernels::KernelOfRows> kernel, const Size& rows) {
  return [kernel = std::move(kernel), rows](SymbolValues values) {
    return std::make_shared<const KernelWithRows>(*kernel, rows.at(values));
  };
}

void make_region_kernel(kernels::Region region, RegionGeometry geometry, Device device,
                        KernelCall& work) {
  while (merge_two_dimensions(geometry)) {
  }
  const auto has_symbols = [](const Shape& x) {
    return std::ranges::any_of(x, &Size::is_symbolic);
  };
  Recipe& recipe = work.recipe;
  recipe.is_symbolic =
      has_symbols(geometry.sizes) || std::ranges::any_of(geometry.strides, has_symbols);
  if (!recipe.is_symbolic) {
    const auto whole = std::make_shared<kernels::Work>(placed(std::move(region), geometry));
    recipe.make = [whole, device](SymbolValues) {
      return prepare_region(std::get<kernels::Region>(*whole), device);
    };
    if (device.is_cpu()) recipe.work = whole;
    recipe.rows = geometry.sizes.empty() ? 1 : geometry.sizes[0];
  } else if (put_rows_first(geometry)) {
    recipe.rows = std::exchange(geometry.sizes[0], kernels::kAnyRows);
    recipe.work = std::make_shared<kernels::Work>(placed(std::move(region), geometry));
    recipe.make = with_rows(kernels::cpu::prepare_for_any_rows(*recipe.work), recipe.rows);
  } else {
    const auto tiled = std::make_shared<TiledOnEntry>(std::move(region), std::move(geometry));
    recipe.make = [tiled](SymbolValues values) { return tiled->kernel_at(values); };
  }
}

}  // namespace anf::vm
