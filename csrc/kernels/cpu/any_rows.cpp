#include "kernels/cpu/any_rows.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace {

// The elements that an output has, which for a sum lie side by side.
int64_t stored_count(const Region& region, const Output& output) {
  int64_t count = 1;
  for (size_t d = 0; d < region.shape.size(); ++d) {
    if (output.access.strides[d] != 0) count *= region.shape[d];
  }
  return count;
}

class EmptyRegion final : public Kernel {
 public:
  explicit EmptyRegion(const Region& region) : inputs_(region.inputs.size()) {
    for (const Output& output : region.outputs) {
      bytes_.push_back(stored_count(region, output) * element_bytes(output.access.element));
    }
  }

  void run(void* const* pointers) const override {
    for (size_t i = 0; i < bytes_.size(); ++i) {
      if (bytes_[i] > 0) std::memset(pointers[inputs_ + i], 0, bytes_[i]);
    }
  }

 private:
  size_t inputs_;
  std::vector<int64_t> bytes_;
};

// A tile program is made for constant sizes. So the rows are cut by their count's binary digits,
// 200 into 128, 64 and 8, and a few programs serve every count.
class RegionOfRows final : public KernelOfRows {
 public:
  explicit RegionOfRows(Region region) : region_(std::move(region)) {
    for (const Access& input : region_.inputs) add_operand(input);
    for (const Output& output : region_.outputs) {
      if (output.access.strides[0] == 0) {
        const int64_t count = stored_count(region_, output);
        sums_.push_back({row_bytes_.size(), output.access.element, count, summed_});
        summed_ += count;
      }
      add_operand(output.access);
    }
  }

  ~RegionOfRows() override {
    for (const auto& kernel : kernels_) delete kernel.load();
  }

  void run(void* const* pointers, int64_t rows) const override {
    if (rows > 0 && (rows <= kMostWhole || std::has_single_bit(static_cast<uint64_t>(rows)))) {
      return kernel_for(rows).run(pointers);
    }
    thread_local Scratch scratch;  // The pieces use workspace().
    auto* totals = reinterpret_cast<double*>(scratch.at_least(8 * summed_));
    std::fill_n(totals, summed_, 0.0);
    c10::SmallVector<void*, 32> moving(pointers, pointers + row_bytes_.size());
    while (rows > 0) {
      const auto piece = static_cast<int64_t>(
          rows < kLeastCut ? rows : std::bit_floor(static_cast<uint64_t>(rows)));
      kernel_for(piece).run(moving.data());
      each_sum(pointers, totals, [](const auto* part, double& total) { total += *part; });
      for (size_t i = 0; i < moving.size(); ++i) {
        moving[i] = static_cast<char*>(moving[i]) + piece * row_bytes_[i];
      }
      rows -= piece;
    }
    each_sum(pointers, totals, []<class T>(T* out, double total) { *out = static_cast<T>(total); });
  }

 private:
  // Starting a piece costs as much as a few rows do.
  static constexpr int64_t kMostWhole = 32, kLeastCut = 16;

  // An output that is summed over the rows. Each piece stores its part there.
  struct Sum {
    size_t operand;
    Element element;
    int64_t count, first_total;
  };

  void add_operand(const Access& access) {
    row_bytes_.push_back(access.strides[0] * element_bytes(access.element));
  }

  template <class Visit>
  void each_sum(void* const* pointers, double* totals, Visit visit) const {
    for (const Sum& sum : sums_) {
      const auto each = [&](auto* out) {
        for (int64_t i = 0; i < sum.count; ++i) visit(out + i, totals[sum.first_total + i]);
      };
      sum.element == Element::F32 ? each(static_cast<float*>(pointers[sum.operand]))
                                  : each(static_cast<double*>(pointers[sum.operand]));
    }
  }

  const Kernel& kernel_for(int64_t rows) const {
    const int64_t digits = std::bit_width(static_cast<uint64_t>(rows));
    std::atomic<const Kernel*>& entry =
        kernels_.at(rows <= kMostWhole ? rows : kMostWhole + digits);
    const Kernel* known = entry.load(std::memory_order_acquire);
    if (known) return *known;
    Region piece = region_;
    piece.shape[0] = rows;
    std::unique_ptr<const Kernel> made = prepare(piece);
    return entry.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
  }

  Region region_;
  std::vector<int64_t> row_bytes_;  // For each operand
  std::vector<Sum> sums_;
  int64_t summed_ = 0;
  mutable std::array<std::atomic<const Kernel*>, kMostWhole + 64> kernels_{};  // Made on first use
};

// A product's routines take their extents as arguments already.
class ProductOfRows final : public KernelOfRows {
 public:
  explicit ProductOfRows(const Product& product) : product_(product) {}

  void run(void* const* pointers, int64_t rows) const override {
    Product product = product_;
    (product.m == kAnyRows ? product.m : product.k) = rows;
    prepare(product)->run(pointers);
  }

 private:
  Product product_;
};

}  // namespace

std::unique_ptr<const KernelOfRows> prepare_for_any_rows(const Work& work) {
  if (const auto* product = std::get_if<Product>(&work)) {
    return std::make_unique<ProductOfRows>(*product);
  }
  return std::make_unique<RegionOfRows>(std::get<Region>(work));
}

std::unique_ptr<const Kernel> prepare_empty(const Region& region) {
  return std::make_unique<EmptyRegion>(region);
}

}  // namespace anf::kernels::cpu
