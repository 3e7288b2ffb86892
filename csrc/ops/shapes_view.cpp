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
  int64_t offset = 0;
  bool copies = false;

  int64_t rank() const { return std::ssize(sizes); }
  void erase(int64_t dim) {
    sizes.erase(sizes.begin() + dim);
    strides.erase(strides.begin() + dim);
  }
  void narrow(int64_t dim, int64_t start, int64_t length) {
    sizes[dim] = length;
    offset = start == kUnknown ? kUnknown : start * strides[dim];
  }
};

using Result = std::optional<std::vector<Geometry>>;
using Function = Result (*)(Geometry, Types);

Result one(Geometry geometry) { return std::vector{std::move(geometry)}; }

Result same(Geometry g, Types) { return one(std::move(g)); }

Result t(Geometry g, Types) {
  if (g.rank() > 2) return std::nullopt;
  std::ranges::reverse(g.sizes);
  std::ranges::reverse(g.strides);
  return one(std::move(g));
}

Result transpose(Geometry g, Types x) {
  const auto a = wrap_dim(x[1], g.rank());
  const auto b = wrap_dim(x[2], g.rank());
  if (!a || !b) return std::nullopt;
  std::swap(g.sizes[*a], g.sizes[*b]);
  std::swap(g.strides[*a], g.strides[*b]);
  return one(std::move(g));
}

Result permute(Geometry g, Types x) {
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

Result unsqueeze(Geometry g, Types x) {
  const auto d = wrap_dim(x[1], g.rank() + 1);
  if (!d) return std::nullopt;
  g.strides.insert(g.strides.begin() + *d, *d == g.rank() ? 1 : g.sizes[*d] * g.strides[*d]);
  g.sizes.insert(g.sizes.begin() + *d, 1);
  return one(std::move(g));
}

Result squeeze(Geometry g, Types x) {
  std::vector<bool> chosen(g.rank(), x.size() == 1);
  if (x.size() > 1) {
    for (const Type& dim : x[1].is(Kind::Tuple) ? Types(x[1].elements()) : x.subspan(1)) {
      const auto d = wrap_dim(dim, g.rank());
      if (!d || chosen[*d]) return std::nullopt;
      chosen[*d] = true;
    }
  }
  for (int64_t d = g.rank(); d-- > 0;) {
    if (chosen[d] && g.sizes[d] == kUnknown) return std::nullopt;
    if (chosen[d] && g.sizes[d] == 1) g.erase(d);
  }
  return one(std::move(g));
}

Result expand(Geometry g, Types x) {
  const std::vector<Type>& wanted = x[1].elements();
  if (!x[1].is(Kind::Tuple) || wanted.size() < g.sizes.size()) return std::nullopt;
  const size_t added = wanted.size() - g.sizes.size();
  g.sizes.insert(g.sizes.begin(), added, 1);
  g.strides.insert(g.strides.begin(), added, 0);
  for (size_t d = 0; d < wanted.size(); ++d) {
    const std::optional<int64_t> size = wanted[d].integer();
    const bool is_fixed = g.sizes[d] != 1 && g.sizes[d] != kUnknown;
    if ((size == -1 && d >= added) || size == g.sizes[d] || (!size && is_fixed)) continue;
    if (is_fixed || size.value_or(0) < 0) return std::nullopt;
    g.sizes[d] = size.value_or(kUnknown);
    g.strides[d] = 0;
  }
  return one(std::move(g));
}

// Strides for new sizes, if no new dimension straddles a gap in memory.
std::optional<Shape> restride(const Geometry& g, const Shape& sizes) {
  Shape strides(sizes.size(), 1);
  int64_t source = g.rank();
  int64_t left = 1;  // Elements of the current evenly spaced run that have no dimension yet.
  int64_t step = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    while (left % sizes[d] != 0) {
      if (g.sizes[--source] == 1) continue;
      if (left == 1) step = g.strides[source];
      if (g.strides[source] != step * left) return std::nullopt;
      left *= g.sizes[source];
    }
    strides[d] = step;
    step *= sizes[d];
    left /= sizes[d];
  }
  return strides;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): every Function takes its own copy.
Result reshape(Geometry g, Types x) {
  if (!x[1].is(Kind::Tuple)) return std::nullopt;
  const int64_t numel = x[0].tensor()->numel();
  Shape sizes;
  int64_t product = 1;
  for (const Type& size : x[1].elements()) {
    sizes.push_back(size.integer().value_or(kUnknown));
    if (sizes.back() < kUnknown) return std::nullopt;
    if (sizes.back() != kUnknown) product *= sizes.back();
  }
  const auto open = std::ranges::count(sizes, kUnknown);
  if (numel == kUnknown || open > 1) return one({sizes, Shape(sizes.size()), kUnknown, true});
  if (open == 0 ? product != numel : product == 0 || numel % product != 0) return std::nullopt;
  if (open == 1) *std::ranges::find(sizes, kUnknown) = numel / product;
  const auto strides = numel == 0 ? std::nullopt : restride(g, sizes);
  // A size given at run time may be wrong, which only ATen would notice.
  const int64_t offset = strides && x[1].constant() ? 0 : kUnknown;
  return one({sizes, strides.value_or(contiguous_strides(sizes)), offset, !strides});
}

Result select(Geometry g, Types x) {
  const auto d = wrap_dim(x[1], g.rank());
  if (!d) return std::nullopt;
  g.narrow(*d, wrap_dim(x[2], g.sizes[*d]).value_or(kUnknown), 1);
  g.erase(*d);
  return one(std::move(g));
}

Result slice(Geometry g, Types x) {
  const auto d = wrap_dim(x[1], g.rank());
  const int64_t step = x[4].integer().value_or(0);
  if (!d || step <= 0) return std::nullopt;
  const int64_t size = g.sizes[*d];
  if (size == kUnknown || !x[2].constant() || !x[3].constant()) {
    g.narrow(*d, kUnknown, kUnknown);
    return one(std::move(g));
  }
  const auto bound = [&](const Type& given, int64_t otherwise) {
    const int64_t index = given.integer().value_or(otherwise);
    return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
  };
  const int64_t start = bound(x[2], 0);
  const int64_t end = bound(x[3], size);
  g.narrow(*d, start, end > start ? (end - start - 1) / step + 1 : 0);
  g.strides[*d] *= std::min(step, std::max<int64_t>(size, 1));
  return one(std::move(g));
}

Result pieces(const Geometry& g, int64_t dim, const Shape& lengths) {
  std::vector<Geometry> result;
  int64_t start = 0;
  for (int64_t length : lengths) {
    result.emplace_back(g).narrow(dim, start, length);
    start = start == kUnknown || length == kUnknown ? kUnknown : start + length;
  }
  const bool fits = start == g.sizes[dim] || start == kUnknown || g.sizes[dim] == kUnknown;
  return fits ? Result(result) : std::nullopt;
}

Result split(Geometry g, Types x) {
  const auto d = wrap_dim(x[2], g.rank());
  const int64_t length = x[1].integer().value_or(0);
  if (!d || length <= 0 || g.sizes[*d] <= 0) return std::nullopt;
  Shape lengths(g.sizes[*d] / length, length);
  if (g.sizes[*d] % length != 0) lengths.push_back(g.sizes[*d] % length);
  return pieces(g, *d, lengths);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): every Function takes its own copy.
Result split_with_sizes(Geometry g, Types x) {
  const auto d = wrap_dim(x[2], g.rank());
  const auto lengths = sizes_in(x[1]);
  return d && lengths ? pieces(g, *d, *lengths) : std::nullopt;
}

Result unbind(Geometry g, Types x) {
  const auto d = wrap_dim(x[1], g.rank());
  if (!d || g.sizes[*d] == kUnknown) return std::nullopt;
  Result result = pieces(g, *d, Shape(g.sizes[*d], 1));
  for (Geometry& piece : *result) piece.erase(*d);
  return result;
}

}  // namespace

bool is_split(const Primitive& primitive) {
  return primitive.name == "split.Tensor" || primitive.name == "split_with_sizes" ||
         primitive.name == "unbind.int";
}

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
      {"expand", expand},
      {"view", reshape},
      {"_unsafe_view", reshape},
      {"select.int", select},
      {"slice.Tensor", slice},
      {"split.Tensor", split},
      {"split_with_sizes", split_with_sizes},
      {"unbind.int", unbind},
  };
  const auto found = primitive.is_view ? table.find(primitive.name) : table.end();
  if (found == table.end() || !operands[0].tensor()) return std::nullopt;
  const TensorType& self = *operands[0].tensor();
  Result geometries =
      found->second({self.sizes, self.strides.value_or(Shape(self.rank()))}, operands);
  if (!geometries) return std::nullopt;
  std::vector<View> views;
  for (Geometry& g : *geometries) {
    View& view = views.emplace_back(View{{self.dtype, self.device, std::move(g.sizes)}});
    if (!view.type.is_static()) continue;
    if (!self.strides) {
      // One step of a sequence of unknown length is usually contiguous, and is copied if not.
      if (found->second == select) view.type.strides = contiguous_strides(view.type.sizes);
      continue;
    }
    view.type.strides = std::move(g.strides);
    if (!g.copies) view.offset = g.offset;
  }
  return views;
}

}  // namespace anf
