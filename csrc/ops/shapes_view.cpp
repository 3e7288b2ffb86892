// Sizes, strides and offsets of views.
#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "ops/shapes.h"

namespace anf {
namespace {

// A view under construction. Strides are carried along even if unknown, and dropped at the end.
struct Geometry {
  Shape sizes;
  Shape strides;
  Size offset = 0;
  bool copies = false;

  int64_t rank() const { return std::ssize(sizes); }
  void erase(int64_t dim) {
    sizes.erase(sizes.begin() + dim);
    strides.erase(strides.begin() + dim);
  }
  void narrow(int64_t dim, const Size& start, const Size& length) {
    sizes[dim] = length;
    offset = start * strides[dim];
  }
};

using Geometries = std::optional<std::vector<Geometry>>;
using Function = Geometries (*)(Geometry, Types);

Geometries one(Geometry geometry) { return std::vector{std::move(geometry)}; }

Geometries same(Geometry g, Types) { return one(std::move(g)); }

Geometries t(Geometry g, Types) {
  if (g.rank() > 2) return std::nullopt;
  std::ranges::reverse(g.sizes);
  std::ranges::reverse(g.strides);
  return one(std::move(g));
}

Geometries transpose(Geometry g, Types x) {
  const auto a = wrap_dim(x[1], g.rank());
  const auto b = wrap_dim(x[2], g.rank());
  if (!a || !b) return std::nullopt;
  std::swap(g.sizes[*a], g.sizes[*b]);
  std::swap(g.strides[*a], g.strides[*b]);
  return one(std::move(g));
}

Geometries permute(Geometry g, Types x) {
  if (x[1].elements().size() != g.sizes.size()) return std::nullopt;
  Geometry result;
  std::vector<bool> used(g.rank());
  for (const Type& dim : x[1].elements()) {
    const auto d = wrap_dim(dim, g.rank());
    if (!d || used[*d]) return std::nullopt;
    used[*d] = true;
    result.sizes.push_back(g.sizes[*d]);
    result.strides.push_back(g.strides[*d]);
  }
  return one(std::move(result));
}

Geometries unsqueeze(Geometry g, Types x) {
  const auto d = wrap_dim(x[1], g.rank() + 1);
  if (!d) return std::nullopt;
  g.strides.insert(g.strides.begin() + *d, *d == g.rank() ? Size(1) : g.sizes[*d] * g.strides[*d]);
  g.sizes.insert(g.sizes.begin() + *d, 1);
  return one(std::move(g));
}

Geometries squeeze(Geometry g, Types x) {
  std::vector<bool> chosen(g.rank(), x.size() == 1);
  if (x.size() > 1) {
    for (const Type& dim : x[1].is(Kind::Tuple) ? Types(x[1].elements()) : x.subspan(1)) {
      const auto d = wrap_dim(dim, g.rank());
      if (!d || chosen[*d]) return std::nullopt;
      chosen[*d] = true;
    }
  }
  for (int64_t d = g.rank(); d-- > 0;) {
    if (chosen[d] && !g.sizes[d].constant() && !g.sizes[d].is_at_least(2)) return std::nullopt;
    if (chosen[d] && g.sizes[d] == 1) g.erase(d);
  }
  return one(std::move(g));
}

Geometries expanded(Geometry g, Types x) {
  const std::vector<Type>& wanted = x[1].elements();
  if (!x[1].is(Kind::Tuple) || wanted.size() < g.sizes.size()) return std::nullopt;
  const size_t added = wanted.size() - g.sizes.size();
  g.sizes.insert(g.sizes.begin(), added, 1);
  g.strides.insert(g.strides.begin(), added, 0);
  bool may_broadcast = false;  // Only the run can tell whether some dimension does.
  for (size_t d = 0; d < wanted.size(); ++d) {
    const Size size = wanted[d].size();
    Size& own = g.sizes[d];
    if ((size == -1 && d >= added) || are_same(size, own)) continue;
    if (size.constant() && (size.hint() < 0 || (own.constant() && own != 1))) return std::nullopt;
    if (own != 1 || !size.is_at_least(0)) g.offset = kUnknown;
    if (own == 0 || own.is_at_least(2)) continue;
    may_broadcast |= own != 1;
    own = size.is_at_least(0) ? size : kUnknown;
    g.strides[d] = 0;
  }
  if (may_broadcast) g.strides = contiguous_strides(g.sizes);
  return one(std::move(g));
}

// Strides for new sizes, if no new dimension straddles a gap in memory.
std::optional<Shape> restride(const Geometry& g, const Shape& sizes) {
  Shape strides(sizes.size(), 1);
  int64_t source = g.rank();
  Size left = 1;  // Elements of the current evenly spaced run that have no dimension yet.
  Size step = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    std::optional<Size> rest;
    while (!(rest = divide_exactly(left, sizes[d]))) {
      if (source == 0) return std::nullopt;
      if (g.sizes[--source] == 1) continue;
      if (left == 1) step = g.strides[source];
      if (!are_same(g.strides[source], step * left)) return std::nullopt;
      left = left * g.sizes[source];
    }
    strides[d] = step;
    step = step * sizes[d];
    left = *rest;
  }
  return strides;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): every Function takes its own copy.
Geometries reshaped(Geometry g, Types x) {
  if (!x[1].is(Kind::Tuple)) return std::nullopt;
  const Size numel = x[0].tensor()->numel();
  Shape sizes;
  Size product = 1;
  bool is_valid = x[1].value() != nullptr;  // Otherwise only ATen would notice a wrong size.
  for (const Type& given : x[1].elements()) {
    const Size size = given.size();
    if (size.constant().value_or(0) < -1) return std::nullopt;
    is_valid &= size == -1 || size.is_at_least(0);
    sizes.push_back(size.is_at_least(0) ? size : kUnknown);
    if (size.is_at_least(0)) product = product * size;
  }
  const auto open = std::ranges::count(sizes, kUnknown);
  if (open == 1) {
    const std::optional<Size> exact = divide_exactly(numel, product);
    if (!exact && numel.constant() && product.constant()) return std::nullopt;
    *std::ranges::find(sizes, kUnknown) = maximum(exact.value_or(floor_divide(numel, product)), 0);
    is_valid &= product.is_at_least(1);
  }
  const Size count = product_of(sizes);
  if (count != numel && count.constant() && numel.constant()) return std::nullopt;
  if (!are_same(count, numel)) return one({sizes, contiguous_strides(sizes), kUnknown});
  const auto strides = numel == 0 ? std::nullopt : restride(g, sizes);
  return one({sizes, strides.value_or(contiguous_strides(sizes)),
              strides && is_valid ? Size(0) : kUnknown, !strides && numel != 0});
}

Geometries select(Geometry g, Types x) {
  const auto d = wrap_dim(x[1], g.rank());
  if (!d) return std::nullopt;
  const Size index = from_front(x[2].size(), g.sizes[*d]);
  const bool is_inside = index.is_at_least(0) && g.sizes[*d].is_at_least(index + 1);
  g.narrow(*d, is_inside ? index : kUnknown, 1);
  g.erase(*d);
  return one(std::move(g));
}

Geometries slice(Geometry g, Types x) {
  constexpr int64_t kPastAnySize = int64_t{1} << 62;
  const auto d = wrap_dim(x[1], g.rank());
  const int64_t step = std::min(x[4].integer().value_or(0), kPastAnySize);
  if (!d || step <= 0) return std::nullopt;
  const Size size = g.sizes[*d];
  const auto bound = [&](const Type& given, const Size& otherwise) {
    if (given.is(Kind::None)) return otherwise;
    const int64_t known = given.integer().value_or(0);
    if (known >= kPastAnySize || known <= -kPastAnySize) return known > 0 ? size : Size(0);
    const Size index = from_front(given.size(), size);
    return given.size().is_at_least(0) ? minimum(index, size) : maximum(index, 0);
  };
  const Size start = bound(x[2], 0);
  const Size span = maximum(bound(x[3], size) - start, 0);
  g.narrow(*d, start, floor_divide(span + (step - 1), step));
  const int64_t longest = std::max<int64_t>(size.constant().value_or(step), 1);
  g.strides[*d] = g.strides[*d] * std::min(step, longest);
  return one(std::move(g));
}

Geometries pieces(const Geometry& g, int64_t dim, const Shape& lengths) {
  std::vector<Geometry> result;
  Size start = 0;
  for (const Size& length : lengths) {
    result.emplace_back(g).narrow(dim, start, length);
    start = start + length;
  }
  if (are_same(start, g.sizes[dim])) return result;
  if (start.constant() && g.sizes[dim].constant()) return std::nullopt;
  for (Geometry& piece : result) piece.offset = kUnknown;
  return result;
}

Geometries split(Geometry g, Types x) {
  const auto d = wrap_dim(x[2], g.rank());
  const int64_t length = x[1].integer().value_or(0);
  const int64_t size = d ? g.sizes[*d].constant().value_or(0) : 0;
  if (!d || length <= 0 || size <= 0) return std::nullopt;
  Shape lengths(size / length, length);
  if (size % length != 0) lengths.emplace_back(size % length);
  return pieces(g, *d, lengths);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): every Function takes its own copy.
Geometries split_with_sizes(Geometry g, Types x) {
  const auto d = wrap_dim(x[2], g.rank());
  const auto lengths = sizes_in(x[1]);
  return d && lengths ? pieces(g, *d, *lengths) : std::nullopt;
}

Geometries unbind(Geometry g, Types x) {
  const auto d = wrap_dim(x[1], g.rank());
  const auto count = d ? g.sizes[*d].constant() : std::nullopt;
  if (!d || !count) return std::nullopt;
  Geometries result = pieces(g, *d, Shape(*count, 1));
  for (Geometry& piece : *result) piece.erase(*d);
  return result;
}

}  // namespace

std::optional<std::vector<View>> infer_views(const Primitive& primitive, Types operands) {
  static const std::unordered_map<std::string_view, Function> table = {
      {"alias", same},
      {"detach", same},
      {"t", t},
      {"transpose.int", transpose},
      {"permute", permute},
      {"unsqueeze", unsqueeze},
      {"squeeze", squeeze},
      {"squeeze.dim", squeeze},
      {"squeeze.dims", squeeze},
      {"expand", expanded},
      {"view", reshaped},
      {"_unsafe_view", reshaped},
      {"select.int", select},
      {"slice.Tensor", slice},
      {"split.Tensor", split},
      {"split_with_sizes", split_with_sizes},
      {"unbind.int", unbind},
  };
  const auto found = primitive.is_view ? table.find(primitive.name) : table.end();
  if (found == table.end() || !operands[0].tensor()) return std::nullopt;
  const TensorType& self = *operands[0].tensor();
  Geometries geometries =
      found->second({self.sizes, self.strides.value_or(Shape(self.rank()))}, operands);
  if (!geometries) return std::nullopt;
  std::vector<View> views;
  for (Geometry& g : *geometries) {
    View& view = views.emplace_back(View{{self.dtype, self.device, std::move(g.sizes)}});
    if (!view.type.has_sizes()) continue;
    if (!self.strides) {
      // One step of a sequence of unknown length is usually contiguous, and is copied if not.
      if (found->second == select) view.type.strides = contiguous_strides(view.type.sizes);
      continue;
    }
    if (std::ranges::any_of(g.strides, &Size::is_unknown)) continue;
    view.type.strides = std::move(g.strides);
    view.offset = g.offset;
    view.copies = g.copies;
  }
  return views;
}

}  // namespace anf
