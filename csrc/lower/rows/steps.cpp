#include "lower/rows/steps.h"

#include <algorithm>
#include <numeric>

#include "kernels/cpu/routines.h"

namespace anf::vm::rows {
namespace {

using kernels::Element;
using kernels::SymbolicProduct;
using kernels::SymbolicRegion;
using Role = Use::Role;

constexpr int64_t kMostRowBytes = 8 << 10, kMostWideRowBytes = 64 << 10;
constexpr int64_t kMostTinyProducts = 2048;  // Multiplications, in one matrix product of a batch.

std::optional<int64_t> multiple_of(const Size& size, const Size& rows) {
  const std::optional<Size> times = divide_exactly(size, rows);
  return times && times->constant() > 0 ? times->constant() : std::nullopt;
}

// Gives the region a first dimension of size 1, whose strides lead from row to row. Returns how
// many of its own rows are in one of those.
std::optional<int64_t> put_rows_first(SymbolicRegion& region, const Size& rows) {
  Shape& sizes = region.shape;
  const auto has_rows = [&](const Size& size) { return multiple_of(size, rows).has_value(); };
  // As in [b, t, 64], the rows may span dimensions.
  while (sizes.size() > 2 && std::ranges::none_of(std::span(sizes).first(1), has_rows) &&
         (sizes[0] == 1 || divide_exactly(rows, sizes[0] * sizes[1])) &&
         merge_with_next(region, 0)) {
  }
  // Among constants, only the first can be told from a width.
  const auto found = rows.is_symbolic() ? std::ranges::find_if(sizes, has_rows) : sizes.begin();
  if (found == sizes.end() || !has_rows(*found)) return std::nullopt;
  const int64_t times = multiple_of(*found, rows).value();
  const auto dim = found - sizes.begin();
  *found = times;
  sizes.insert(sizes.begin(), 1);
  for (Shape* strides : strides_in(region)) {
    for (size_t d = 0; d < strides->size(); ++d) {
      if (sizes[d + 1] == 1 && d != static_cast<size_t>(dim)) (*strides)[d] = 0;
    }
    strides->insert(strides->begin(), (*strides)[dim] * times);
  }
  return has_symbols(region) ? std::nullopt : std::optional(times);
}

class MemberBuilder {
 public:
  MemberBuilder(const Instruction& fused, const Size& rows) : member{&fused}, rows_(rows) {}

  bool add(const SymbolicRegion& region) {
    std::vector<size_t> pointers(region.inputs.size() + region.outputs.size());
    std::iota(pointers.begin(), pointers.end(), 0);
    if (!add_region(region, pointers)) return false;
    return std::ranges::all_of(member.steps[0].uses, [](const Use& use) {
      return use.role != Role::Written || !use.has_forms() || use.stride == use.span;
    });
  }

  bool add(SymbolicProduct p) {
    if (p.batch != 1) return add_batch(p);
    const auto along_m = multiple_of(p.m, rows_);
    const auto along_k = multiple_of(p.k, rows_);
    // Of two constants, the larger is the rows.
    if ((!along_m && !along_k) || p.m == p.k) return false;
    const bool sums_rows = !along_m || (along_k && *along_k > *along_m);
    const int64_t times = (sums_rows ? along_k : along_m).value();
    (sums_rows ? p.k : p.m) = times;
    p.left[0] = p.right[0] = p.addend[0] = 0;
    const auto varies = [](const std::array<Size, 3>& x) {
      return std::ranges::any_of(x, &Size::is_symbolic);
    };
    if (varies({p.m, p.n, p.k}) || varies(p.left) || varies(p.right) || varies(p.addend))
      return false;
    member.has_subrows = times > 1;
    return add_product(evaluate(p), sums_rows);
  }

  bool add(const kernels::SymbolicConcat& concat) {
    const auto width = multiple_of(concat.count, rows_);
    if (!width) return false;
    const Element element = concat.element_bytes == 4 ? Element::F32 : Element::F64;
    const size_t result = concat.parts.size();
    Size covered = 0;
    for (const auto& part : concat.parts)
      covered = covered + (part.adds ? 0 : product_of(part.sizes));
    if (covered != concat.count) {
      add_region({element, {rows_, *width}, {}, {{Math::Constant}}, {{0, {element, {*width, 1}}}}},
                 {result});
    }
    for (size_t i = 0; i < result; ++i) {
      const auto& part = concat.parts[i];
      SymbolicRegion move{element, part.sizes, {{element, part.from}}, {{Math::Load}}};
      std::vector<size_t> pointers = {i, result};
      if (part.adds) {
        move.inputs.push_back({element, part.to});
        move.steps.insert(move.steps.end(), {{Math::Load, {1}}, {Math::Add, {1, 0}}});
        pointers.push_back(result);
      }
      move.outputs.push_back({static_cast<int>(move.steps.size()) - 1, {element, part.to}});
      if (part.offset.is_symbolic() || !add_region(std::move(move), pointers)) return false;
      for (Use& use : std::span(member.steps.back().uses).subspan(1)) {
        use.offset = part.offset.at({});
        if (use.stride != *width || use.offset + use.span > *width) return false;
      }
    }
    return true;
  }

  bool add(const kernels::Indexed& work) {
    if (work.count != rows_) return false;
    Use indices = use(1, Element::F64, work.index_stride, 1);
    indices.is_index = true;
    Use table = use(0, work.element, 0, 0);
    if (table.index >= 0) table.role = work.adds ? Role::Addend : Role::Table;
    Step step{work, {table, indices, use(2, work.element, work.width, work.width)}};
    if (work.adds) step.uses.push_back(use(3, work.element, 0, 0));
    member.steps.push_back(std::move(step));
    return true;
  }

  Member member;

 private:
  Use use(size_t pointer, Element element, int64_t stride, int64_t span) const {
    const Instruction& fused = *member.instruction;
    const bool is_input = pointer < fused.inputs.size();
    const Buffer& buffer =
        is_input ? fused.inputs[pointer] : fused.outputs[pointer - fused.inputs.size()];
    if (buffer.index < 0) return {};
    Use found{is_input ? Role::Read : Role::Written,
              buffer.index,
              element,
              buffer.offset / kernels::cpu::element_bytes(element),
              stride,
              span};
    for (const auto& [input, shift] : fused.recipe->offsets) {
      if (input == pointer) found.shift = shift;
    }
    return found;
  }

  bool add_region(SymbolicRegion described, const std::vector<size_t>& pointers) {
    const auto times = put_rows_first(described, rows_);
    if (!times) return false;
    member.has_subrows |= *times > 1;
    const kernels::Region region = evaluate(described);
    Step step{region};
    const auto add_use = [&](const kernels::Access& access) {
      int64_t span = 1;
      for (size_t d = 1; d < region.shape.size(); ++d)
        span += (region.shape[d] - 1) * access.strides[d];
      step.uses.push_back(use(pointers[step.uses.size()], access.element, access.strides[0], span));
    };
    for (const kernels::Access& input : region.inputs) add_use(input);
    for (const kernels::Output& output : region.outputs) add_use(output.access);
    member.steps.push_back(std::move(step));
    return true;
  }

  // Many tiny products are a sum of element-wise ones, whose vectors can lie across the batch.
  bool add_batch(const SymbolicProduct& p) {
    if (p.has_addend || (p.m * p.n * p.k).constant().value_or(INT64_MAX) > kMostTinyProducts)
      return false;
    const SymbolicRegion region{p.element,
                                {p.batch, p.m, p.n, p.k},
                                {{p.element, {p.left[0], p.left[1], 0, p.left[2]}},
                                 {p.element, {p.right[0], 0, p.right[2], p.right[1]}}},
                                {{Math::Load, {0}}, {Math::Load, {1}}, {Math::Mul, {0, 1}}},
                                {{2, {p.element, {p.m * p.n, p.n, 1, 0}}}}};
    return add_region(region, {0, 1, 3});
  }

  bool add_product(const kernels::Product& p, bool sums_rows) {
    const int64_t times = sums_rows ? p.k : p.m;
    const auto lines = [&](size_t pointer, int64_t stride, int64_t size, int64_t step) {
      return use(pointer, p.element, times * stride, (times - 1) * stride + (size - 1) * step + 1);
    };
    if (!sums_rows) {
      member.steps.push_back({p,
                              {lines(0, p.left[1], p.k, p.left[2]), use(1, p.element, 0, p.k * p.n),
                               lines(2, p.addend[1], p.n, p.addend[2]), lines(3, p.n, p.n, 1)}});
      return true;
    }
    Use addend = use(2, p.element, 0, 0);
    if (p.has_addend) addend.role = Role::Addend;
    member.steps.push_back(
        {p,
         {lines(0, p.left[2], p.m, p.left[1]), lines(1, p.right[1], p.n, p.right[2]), addend,
          use(3, p.element, 0, p.m * p.n)},
         true});
    return !p.has_addend || ((p.m == 1 || p.addend[1] == p.n) && (p.n == 1 || p.addend[2] == 1));
  }

  Size rows_;
};

// The size that varies, or else the one that is most like a count of samples.
struct LeadingSize {
  Size operator()(const SymbolicRegion& region) const {
    Size varying = 1;
    for (const Size& size : region.shape) varying = size.is_symbolic() ? varying * size : varying;
    return varying != 1 || region.shape.empty() ? varying : region.shape[0];
  }
  Size operator()(const SymbolicProduct& p) const {
    if (p.batch != 1) return p.batch;
    return p.k.is_symbolic() || (!p.m.is_symbolic() && p.k.hint() > p.m.hint()) ? p.k : p.m;
  }
  Size operator()(const kernels::SymbolicConcat& concat) const {
    return concat.parts.empty() || concat.parts[0].sizes.empty() ? 1 : concat.parts[0].sizes[0];
  }
  Size operator()(const kernels::Indexed& work) const { return work.count; }
};

}  // namespace

int64_t Use::item_bytes() const { return kernels::cpu::element_bytes(element); }

std::optional<Member> by_rows(const Instruction& fused, const Size& rows, bool may_be_wide) {
  if (!fused.recipe || !fused.recipe->work) return std::nullopt;
  MemberBuilder builder(fused, rows);
  if (!std::visit([&](const auto& work) { return builder.add(work); }, *fused.recipe->work))
    return std::nullopt;
  for (const Step& step : builder.member.steps) {
    const auto is_unfit = [&](const Use& x) {
      return x.row_bytes() > (may_be_wide ? kMostWideRowBytes : kMostRowBytes) ||
             (x.has_forms() && x.shift != 0);
    };
    if (std::ranges::any_of(step.uses, is_unfit)) return std::nullopt;
  }
  return std::move(builder.member);
}

// A view may have made [16 n, 9] of [n, 16, 9]. The group then has the rows of that base, so that
// the kernels which read it as it is can join.
std::optional<Size> rows_of(const Instruction& fused) {
  if (!fused.recipe || !fused.recipe->work) return std::nullopt;
  Size rows = std::visit(LeadingSize(), *fused.recipe->work);
  const std::optional<Member> member = rows.hint() > 1 ? by_rows(fused, rows) : std::nullopt;
  if (!member) return std::nullopt;
  std::vector<Symbol> symbols;
  rows.list_symbols(symbols);
  Shape fewer(symbols.begin(), symbols.end());
  for (const Buffer& input : fused.inputs) {
    const auto moves = [&](const Use& use) { return use.index == input.index && use.stride != 0; };
    if (!input.layout || std::ranges::none_of(member->steps[0].uses, moves)) continue;
    const Shape sizes =
        input.layout->symbolic ? input.layout->symbolic->sizes : shape_of(input.layout->sizes);
    if (!sizes.empty()) fewer.push_back(sizes[0]);
  }
  constexpr int64_t kLeastFewer = 32, kMostSubrows = 32;
  for (const Size& other : fewer) {
    const bool suits =
        other.hint() >= kLeastFewer && multiple_of(rows, other).value_or(INT64_MAX) <= kMostSubrows;
    if (suits && by_rows(fused, other)) rows = other;
  }
  return rows;
}

}  // namespace anf::vm::rows
