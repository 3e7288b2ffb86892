#include "lower/rows/forms.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/region.h"
#include "kernels/cpu/routines.h"
#include "transforms/min_cut.h"

namespace anf::vm::rows {
namespace {

constexpr int64_t kUsualHeight = 32;

double lanes_of(int64_t item_bytes) {
  return static_cast<double>(vector_bytes(kernels::cpu::routines().isa)) /
         static_cast<double>(item_bytes);
}

// These give cycles for each row.
double to_transpose(const Moving& value) {
  constexpr double kSquare = 3, kCopy = 0.3;
  const auto width = static_cast<double>(value.end - value.begin);
  if (value.item_bytes == 1) return width;
  return width == 1 ? kCopy : kSquare * std::ceil(width / lanes_of(value.item_bytes));
}

double to_multiply(const kernels::Product& p, bool in_planes) {
  const double lanes = lanes_of(kernels::cpu::element_bytes(p.element));
  const auto [m, n, k] =
      std::array{static_cast<double>(p.m), static_cast<double>(p.n), static_cast<double>(p.k)};
  // A plane is few vectors wide, so each weight is used less often once it is loaded.
  constexpr double kNarrow = 1.3, kRaggedRow = 3;
  if (in_planes) return m * n * (kNarrow * k / 2 + 1) / lanes;
  if (p.n == 1) return m * (k / lanes + 2);
  const double vectors = std::ceil(n / lanes);
  return m * (vectors * (k / 2 + 1) + (vectors * lanes == n ? 0 : kRaggedRow));
}

double to_run(const Step& step, bool in_planes) {
  if (const auto* region = std::get_if<kernels::Region>(&step.work))
    return kernels::cpu::estimate_cycles(for_block(*region, kUsualHeight, in_planes)) /
           kUsualHeight;
  if (const auto* product = std::get_if<kernels::Product>(&step.work)) {
    if (!step.sums_rows) return to_multiply(*product, in_planes);
    const double vectors =
        std::ceil(static_cast<double>(product->n) / lanes_of(step.uses[0].item_bytes()));
    return static_cast<double>(product->m * product->k) * vectors / 2;
  }
  return 2 + static_cast<double>(step.uses[2].span) / lanes_of(step.uses[2].item_bytes());
}

double to_run(const Member& member, bool in_planes) {
  double cycles = 0;
  for (const Step& step : member.steps) cycles += to_run(step, in_planes);
  return cycles;
}

// On its own, a batch of products is taken one matrix at a time.
double to_run_apart(const Member& member) {
  const auto* batch = std::get_if<kernels::SymbolicProduct>(member.instruction->recipe->work.get());
  if (!batch || batch->batch == 1) return to_run(member, false);
  constexpr double kEachMatrix = 80;
  const auto& region = std::get<kernels::Region>(member.steps[0].work);
  return static_cast<double>(region.shape[1]) *
         (kEachMatrix + static_cast<double>((batch->m * batch->n * batch->k).hint()) / 16);
}

bool needs_rows(const Step& step) {
  const bool is_region = std::holds_alternative<kernels::Region>(step.work);
  const auto leaves_its_row = [&](const Use& use) {
    if (!use.has_forms()) return use.is_planar() && !is_region;
    return use.offset % use.stride + use.span > use.stride;
  };
  return step.sums_rows || std::holds_alternative<kernels::Indexed>(step.work) ||
         std::ranges::any_of(step.uses, leaves_its_row);
}

}  // namespace

// Our own planes are filled up, so a step that uses no others, and sums no rows, need not know how
// many there are.
kernels::SymbolicRegion for_block(const kernels::Region& region, int64_t height, bool in_planes) {
  kernels::SymbolicRegion block = as_symbolic(region);
  const auto is_sum = [](const kernels::Output& x) { return x.access.strides[0] == 0; };
  bool is_exact = !in_planes || std::ranges::any_of(region.outputs, is_sum);
  for (Shape* strides : strides_in(block)) {
    if (!in_planes || (*strides)[0] == 0) continue;
    bool is_planar = false;
    for (size_t d = 1; d < strides->size(); ++d)
      is_planar |= (*strides)[0] == 1 && (*strides)[d] != 0 && region.shape[d] > 1;
    is_exact |= is_planar;
    if (is_planar) continue;
    for (Size& stride : *strides) stride = stride * height;
    (*strides)[0] = 1;
  }
  block.shape[0] = is_exact ? kernels::cpu::share_of_rows(height) : height;
  return block;
}

kernels::SymbolicProduct for_block(const kernels::Product& p, bool sums_rows, int64_t height,
                                   bool in_planes) {
  using Triple = std::array<Size, 3>;
  const auto same = [](const std::array<int64_t, 3>& x) { return Triple{x[0], x[1], x[2]}; };
  const Size rows = kernels::cpu::share_of_rows(height);
  if (sums_rows)
    return {p.element, 1, p.m, p.n, rows * p.k, same(p.left), same(p.right), {0, p.n, 1}, true};
  if (!in_planes) {
    return {p.element,      1,           rows * p.m, p.n, p.k, same(p.left), same(p.right),
            same(p.addend), p.has_addend};
  }
  // out' = right' @ left', for each of a row's own rows.
  const auto planes = [&](const std::array<int64_t, 3>& x) {
    return x[1] == 0 ? Triple{0, x[2], 0} : Triple{x[1] * height, x[2] * height, 1};
  };
  return {
      p.element,        p.m,         p.n, height, p.k, {0, p.right[2], p.right[1]}, planes(p.left),
      planes(p.addend), p.has_addend};
}

Forms::Forms(const std::vector<Member>& members, const std::function<bool(int)>& is_read_later) {
  // The sink's side is in planes.
  MinCut cut;
  const auto units = [](double time) { return std::llround(64 * time); };
  std::vector<int> vertices;
  for (size_t i = 0; i < members.size(); ++i) {
    const Member& member = members[i];
    const int vertex = vertices.emplace_back(cut.add_vertex());
    const bool is_fixed = std::ranges::any_of(member.steps, needs_rows);
    cut.add_edge(MinCut::kSource, vertex,
                 is_fixed ? MinCut::kUncuttable : units(to_run(member, true)));
    cut.add_edge(vertex, MinCut::kSink, units(to_run(member, false)));
    for (const Step& step : member.steps) {
      for (const Use& use : step.uses) {
        if (!use.has_forms()) continue;
        Moving& value = values[Moving::key_of(use)];
        value.item_bytes = use.item_bytes();
        value.begin = std::min(value.begin, use.offset % use.stride);
        value.end = std::max(value.end, std::min(use.offset % use.stride + use.span, use.stride));
        if (value.users.empty() || value.users.back() != i) value.users.push_back(i);
        if (use.role != Use::Role::Written) continue;
        value.is_made = true;
        value.is_outside = is_read_later(use.index);
      }
    }
  }
  // The middle edge is cut if the value has users on both sides.
  for (const auto& [key, value] : values) {
    const int in = cut.add_vertex();
    const int out = cut.add_vertex();
    cut.add_edge(in, out, units(to_transpose(value)));
    if (value.is_outside) cut.add_edge(MinCut::kSource, in, MinCut::kUncuttable);
    for (const size_t user : value.users) {
      cut.add_edge(vertices[user], in, MinCut::kUncuttable);
      cut.add_edge(out, vertices[user], MinCut::kUncuttable);
    }
  }
  const std::vector<bool> sides = cut.solve();
  for (size_t i = 0; i < members.size(); ++i) {
    in_planes.push_back(sides[vertices[i]]);
    cycles += to_run(members[i], in_planes[i]);
    cycles_apart += to_run_apart(members[i]);
  }
  for (const auto& [key, value] : values) {
    const auto planar = std::ranges::count_if(value.users, [&](size_t i) { return in_planes[i]; });
    if (planar > 0 && (value.is_outside || planar < std::ssize(value.users)))
      cycles += to_transpose(value);
  }
}

}  // namespace anf::vm::rows
