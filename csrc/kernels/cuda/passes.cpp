#include "kernels/cuda/passes.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

namespace anf::kernels::cuda {
namespace {

constexpr int64_t kWarp = 32;
constexpr int64_t kEnoughBlocks = 1024;  // To fill the largest devices.
constexpr int64_t kTermsPerThread = 8;   // With fewer, adding up the threads' sums dominates.

using Dims = std::vector<size_t>;

int64_t power_of_two_above(int64_t n) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(n)));
}

Dims summed_dims(const Region& region, const Access& access) {
  Dims dims;
  for (size_t d = 0; d < region.shape.size(); ++d) {
    if (region.shape[d] > 1 && access.strides[d] == 0) dims.push_back(d);
  }
  return dims;
}

std::vector<Access*> accesses(Pass& pass) {
  std::vector<Access*> all;
  for (Operand& operand : pass.inputs) all.push_back(&operand.access);
  for (Operand& operand : pass.outputs) all.push_back(&operand.access);
  return all;
}

void take_needed_steps(const Region& region, Pass& pass) {
  std::vector<bool> is_needed(region.steps.size());
  for (const Operand& output : pass.outputs) is_needed[output.step] = true;
  for (size_t i = region.steps.size(); i-- > 0;) {
    for (int j = 0; is_needed[i] && j < operand_count(region.steps[i].math); ++j) {
      is_needed[region.steps[i].operands[j]] = true;
    }
  }
  std::vector<int> positions(region.steps.size());
  for (size_t i = 0; i < region.steps.size(); ++i) {
    if (!is_needed[i]) continue;
    positions[i] = static_cast<int>(pass.steps.size());
    Step& step = pass.steps.emplace_back(region.steps[i]);
    for (int j = 0; j < operand_count(step.math); ++j) {
      step.operands[j] = positions[step.operands[j]];
    }
    if (step.math != Math::Load) continue;
    pass.inputs.push_back({step.operands[0], 0, region.inputs[step.operands[0]]});
    step.operands[0] = static_cast<int>(pass.inputs.size()) - 1;
  }
  for (Operand& output : pass.outputs) output.step = positions[output.step];
}

// Orders the dimensions so that neighbouring threads touch neighbouring memory, and merges those
// that every operand crosses in one stride.
void arrange(const std::vector<int64_t>& shape, const Dims& summed, Pass& pass) {
  const std::vector<Access*> all = accesses(pass);
  const auto reach = [&](size_t d) {
    int64_t most = 0;
    for (const Access* access : all) most = std::max(most, access->strides[d]);
    return most;
  };
  const auto is_summed = [&](size_t d) { return std::ranges::count(summed, d) > 0; };
  Dims order;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] > 1) order.push_back(d);
  }
  std::ranges::stable_sort(order, std::greater(), reach);
  pass.terms_are_adjacent = !order.empty() && is_summed(order.back());
  std::ranges::stable_sort(order, std::less(), is_summed);

  Dims inner;  // The last of each run that is merged.
  for (const size_t d : order) {
    const auto continues = [&](const Access* access) {
      return access->strides[inner.back()] == access->strides[d] * shape[d];
    };
    if (!inner.empty() && is_summed(inner.back()) == is_summed(d) &&
        std::ranges::all_of(all, continues)) {
      inner.back() = d;
      pass.shape.back() *= shape[d];
    } else {
      inner.push_back(d);
      pass.shape.push_back(shape[d]);
      pass.kept_rank += is_summed(d) ? 0 : 1;
    }
    (is_summed(d) ? pass.summed : pass.kept) *= shape[d];
  }
  for (Access* access : all) {
    std::vector<int64_t> strides;
    for (const size_t d : inner) strides.push_back(access->strides[d]);
    access->strides = std::move(strides);
  }
}

void share_among_threads(Pass& pass) {
  const int64_t most = std::min(power_of_two_above(pass.summed), kBlockThreads);
  if (pass.terms_are_adjacent) {
    const int64_t busy = power_of_two_above(pass.summed / kTermsPerThread);
    pass.sum_threads = std::min(most, std::max(busy, kWarp));
  } else {
    const int64_t across = std::min(power_of_two_above(pass.kept), kWarp);
    pass.sum_threads = std::min(most, kBlockThreads / across);
  }
}

bool may_share_memory(const Region& region, const Output& output) {
  return std::ranges::any_of(region.inputs, [&](const Access& input) {
    return input.element == output.access.element &&
           summed_dims(region, input) == summed_dims(region, output.access);
  });
}

// Sends a sum to scratch memory instead, and returns the pass that takes it from there.
Pass defer(const Pass& pass, Operand& output, int64_t& scratch_doubles) {
  std::vector<int64_t> shape(pass.shape.begin(), pass.shape.begin() + pass.kept_rank);
  Operand parts{Operand::kScratch, scratch_doubles, {Element::F64, shape}, output.step, 1, true};
  std::exclusive_scan(shape.rbegin(), shape.rend(), parts.access.strides.rbegin(), int64_t{1},
                      std::multiplies());
  scratch_doubles += pass.kept * pass.splits;

  Pass total{.compute = Element::F64, .inputs = {parts}, .steps = {{Math::Load}}};
  total.inputs[0].access.strides.push_back(pass.kept);
  Operand& result = total.outputs.emplace_back(output);
  result.step = 0;
  result.access.strides.resize(pass.kept_rank);
  result.access.strides.push_back(0);
  shape.push_back(pass.splits);
  arrange(shape, {pass.kept_rank}, total);
  share_among_threads(total);

  parts.access.strides.resize(pass.shape.size());
  output = std::move(parts);
  return total;
}

}  // namespace

int operand_count(Math math) {
  if (math < Math::Neg) return 0;
  if (math < Math::Add) return 1;
  return math < Math::Where ? 2 : 3;
}

Passes plan_passes(const Region& region) {
  std::map<Dims, std::vector<Operand>> groups;
  for (size_t i = 0; i < region.outputs.size(); ++i) {
    const Output& output = region.outputs[i];
    const Dims dims = summed_dims(region, output.access);
    const auto pointer = static_cast<int>(region.inputs.size() + i);
    groups[dims].push_back({pointer, 0, output.access, output.step, output.scale, !dims.empty()});
  }
  // Every pass visits every element, so the last one also stores those that aren't summed. An input
  // may be overwritten only then.
  if (groups.size() > 1 && groups.contains({})) {
    std::ranges::move(groups[{}], std::back_inserter(groups.rbegin()->second));
    groups.erase(Dims());
  }

  Passes passes;
  std::vector<Pass> totals;
  for (const auto& [dims, outputs] : groups) {
    Pass& pass = passes.list.emplace_back(Pass{.compute = region.compute, .outputs = outputs});
    take_needed_steps(region, pass);
    arrange(region.shape, dims, pass);
    share_among_threads(pass);
    const int64_t useful = pass.summed / (pass.sum_threads * kTermsPerThread);
    pass.splits = std::max<int64_t>(1, std::min(useful, kEnoughBlocks / pass.blocks()));

    const bool is_last = passes.list.size() == groups.size();
    for (Operand& output : pass.outputs) {
      const Output& given = region.outputs[output.pointer - region.inputs.size()];
      if (output.is_sum && (pass.splits > 1 || (!is_last && may_share_memory(region, given)))) {
        totals.push_back(defer(pass, output, passes.scratch_doubles));
      }
    }
  }
  std::ranges::move(totals, std::back_inserter(passes.list));
  return passes;
}

}  // namespace anf::kernels::cuda
