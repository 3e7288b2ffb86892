#include "kernels/region.h"

#include <algorithm>

namespace anf::kernels {
namespace {

template <class To, class From, class Convert>
RegionOf<To> converted(const RegionOf<From>& region, Convert convert) {
  const auto access = [&](const AccessOf<From>& x) {
    return AccessOf<To>{x.element, convert(x.strides), x.is_on_host};
  };
  RegionOf<To> result{region.compute, convert(region.shape), {}, region.steps};
  for (const auto& input : region.inputs) result.inputs.push_back(access(input));
  for (const auto& x : region.outputs)
    result.outputs.push_back({x.step, access(x.access), x.scale});
  return result;
}

}  // namespace

Region evaluate(const SymbolicRegion& region, SymbolValues values) {
  return converted<int64_t>(region, [&](const Shape& x) { return anf::evaluate(x, values); });
}

Product evaluate(const SymbolicProduct& p, SymbolValues values) {
  const auto all = [&](const std::array<Size, 3>& x) {
    return std::array{x[0].at(values), x[1].at(values), x[2].at(values)};
  };
  return {p.element,   p.batch.at(values), p.m.at(values), p.n.at(values), p.k.at(values),
          all(p.left), all(p.right),       all(p.addend),  p.has_addend};
}

Concat evaluate(const SymbolicConcat& concat, SymbolValues values) {
  Concat result{concat.element_bytes, concat.count.at(values)};
  for (const SymbolicConcat::Part& part : concat.parts) {
    result.parts.push_back({anf::evaluate(part.sizes, values), anf::evaluate(part.to, values),
                            anf::evaluate(part.from, values), part.offset.at(values), part.adds});
  }
  return result;
}

SymbolicRegion as_symbolic(const Region& region) { return converted<Size>(region, shape_of); }

bool has_symbols(const SymbolicRegion& region) {
  const auto has_any = [](const Shape& x) { return std::ranges::any_of(x, &Size::is_symbolic); };
  return has_any(region.shape) ||
         std::ranges::any_of(region.inputs, has_any, &AccessOf<Size>::strides) ||
         std::ranges::any_of(region.outputs, has_any,
                             [](const OutputOf<Size>& x) { return x.access.strides; });
}

std::vector<Shape*> strides_in(SymbolicRegion& region) {
  std::vector<Shape*> strides;
  for (auto& input : region.inputs) strides.push_back(&input.strides);
  for (auto& output : region.outputs) strides.push_back(&output.access.strides);
  return strides;
}

bool merge_with_next(SymbolicRegion& region, size_t dim) {
  Shape& sizes = region.shape;
  if (dim + 1 >= sizes.size()) return false;
  const std::vector<Shape*> strides = strides_in(region);
  const auto continues = [&](const Shape* x) {
    return are_same((*x)[dim], (*x)[dim + 1] * sizes[dim + 1]);
  };
  if (sizes[dim] != 1 && sizes[dim + 1] != 1 && !std::ranges::all_of(strides, continues))
    return false;
  const auto gone = static_cast<ptrdiff_t>(sizes[dim + 1] == 1 ? dim + 1 : dim);
  sizes[dim] = sizes[dim + 1] = sizes[dim] * sizes[dim + 1];
  sizes.erase(sizes.begin() + gone);
  for (Shape* x : strides) x->erase(x->begin() + gone);
  return true;
}

}  // namespace anf::kernels
