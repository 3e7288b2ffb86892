#include "kernels/cuda/passes.h"

#include <algorithm>
#include <bit>
#include <map>

#include "kernels/cuda/writer.h"

namespace anf::kernels::cuda {
namespace {

constexpr int64_t kWarp = 32;
constexpr int64_t kEnoughBlocks = 1024;  // To fill the largest devices.
constexpr int64_t kTermsPerThread = 8;   // With fewer, adding up the threads' sums dominates.

using Dims = std::vector<size_t>;

int64_t power_of_two_above(int64_t n) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max<int64_t>(n, 1))));
}

Dims summed_dims(const Shape& shape, const Shape& strides) {
  Dims dims;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] != 1 && strides[d] == 0) dims.push_back(d);
  }
  return dims;
}

// Orders the dimensions so that neighbouring threads touch neighbouring memory, and merges those
// that every operand crosses in one stride.
void arrange(Pass& pass, const Dims& summed) {
  SymbolicRegion& region = pass.region;
  for (size_t i = 0; i < region.outputs.size(); ++i) {
    if (std::ranges::count(pass.sums, i) + std::ranges::count(pass.stores, i) == 0)
      std::ranges::fill(region.outputs[i].access.strides, 0);  // It must not steer this pass.
  }
  std::vector<Shape*> lists = strides_in(region);
  const auto reach = [&](size_t d) {
    int64_t sum = 0;
    for (const Shape* strides : lists) sum += (*strides)[d].hint();
    return sum;
  };
  const auto is_summed = [&](size_t d) { return std::ranges::count(summed, d) > 0; };
  Dims order;
  for (size_t d = 0; d < region.shape.size(); ++d) {
    if (region.shape[d] != 1) order.push_back(d);
  }
  std::ranges::stable_sort(order, std::greater(), reach);
  const bool terms_are_adjacent = !order.empty() && is_summed(order.back());
  std::ranges::stable_sort(order, std::less(), is_summed);
  lists.push_back(&region.shape);
  for (Shape* list : lists) {
    Shape ordered;
    for (const size_t d : order) ordered.push_back((*list)[d]);
    *list = std::move(ordered);
  }
  pass.kept_rank = order.size() - summed.size();
  for (size_t d = order.size(); d-- > 0;) {
    if (d + 1 != pass.kept_rank && merge_with_next(region, d) && d < pass.kept_rank)
      --pass.kept_rank;
  }
  pass.sharing =
      Sharing::choose(product_of(pass.kept()), product_of(pass.summed()), terms_are_adjacent);
}

}  // namespace

Sharing Sharing::choose(const Size& sums, const Size& terms, bool terms_are_adjacent) {
  const auto up_to = [](const Size& count, int64_t most) {
    return std::min(power_of_two_above(count.constant().value_or(most)), most);
  };
  const int64_t most = up_to(terms, kBlockThreads);
  if (most <= kTermsPerThread) return {};
  if (!terms_are_adjacent) return {std::min(most, kBlockThreads / up_to(sums, kWarp)), false};
  const int64_t busy = sums == 1 ? most : power_of_two_above(terms.hint() / kTermsPerThread);
  return {std::min(most, std::max(busy, kWarp)), true};
}

int64_t Sharing::sums_per_block() const { return kBlockThreads / sum_threads; }

int64_t Sharing::splits(int64_t sums, int64_t terms) const {
  const int64_t useful = terms / (sum_threads * kTermsPerThread);
  const int64_t blocks = std::max<int64_t>(blocks_for(sums, sums_per_block()), 1);
  // A second launch takes longer than a few more terms for each thread do.
  return useful <= kTermsPerThread ? 1 : std::clamp<int64_t>(kEnoughBlocks / blocks, 1, useful);
}

std::vector<Pass> plan_passes(const SymbolicRegion& region) {
  std::map<Dims, Pass> by_dims;
  std::vector<size_t> stores;
  for (size_t i = 0; i < region.outputs.size(); ++i) {
    const Dims dims = summed_dims(region.shape, region.outputs[i].access.strides);
    (dims.empty() ? stores : by_dims[dims].sums).push_back(i);
  }
  // Every pass visits every element, so any can store those that aren't summed.
  (by_dims.empty() ? by_dims[{}] : by_dims.begin()->second).stores = std::move(stores);
  std::vector<Pass> passes;
  for (auto& [dims, pass] : by_dims) {
    pass.region = region;
    arrange(pass, dims);
    passes.push_back(std::move(pass));
  }
  return passes;
}

}  // namespace anf::kernels::cuda
