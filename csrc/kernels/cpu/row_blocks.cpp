#include "kernels/cpu/row_blocks.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>

#include "kernels/cpu/any_rows.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/nodes.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace {

constexpr size_t kAddend = 2, kResult = 3;  // Among a product's pointers

std::optional<std::vector<RowUse>> uses_of(const Region& region, int64_t rows) {
  if (region.shape.empty() || region.shape[0] != rows) return std::nullopt;
  std::vector<RowUse> uses;
  const auto add = [&](const Access& access) {
    int64_t span = 1;
    for (size_t d = 1; d < region.shape.size(); ++d) {
      span += (region.shape[d] - 1) * access.strides[d];
    }
    const int64_t bytes = element_bytes(access.element);
    return uses.emplace_back(RowUse{access.strides[0] * bytes, span * bytes});
  };
  for (const Access& input : region.inputs) add(input);
  for (const Output& output : region.outputs) {
    const RowUse use = add(output.access);
    if (use.stride != 0 && use.stride != use.span) return std::nullopt;
  }
  return uses;
}

std::optional<std::vector<RowUse>> uses_of(const Product& p, int64_t rows) {
  const int64_t bytes = element_bytes(p.element);
  const auto line = [&](int64_t stride, int64_t size, int64_t step) {
    return RowUse{stride * bytes, ((size - 1) * step + 1) * bytes};
  };
  if (p.batch != 1 || (p.m == rows) == (p.k == rows)) return std::nullopt;
  if (p.m == rows) {
    return {{line(p.left[1], p.k, p.left[2]),
             {0, p.k * p.n * bytes},
             line(p.addend[1], p.n, p.addend[2]),
             line(p.n, p.n, 1)}};
  }
  const bool is_dense = (p.m == 1 || p.addend[1] == p.n) && (p.n == 1 || p.addend[2] == 1);
  if (p.has_addend && !is_dense) return std::nullopt;
  return {{line(p.left[2], p.m, p.left[1]),
           line(p.right[1], p.n, p.right[2]),
           {0, 0, true},
           {0, p.m * p.n * bytes}}};
}

class RowBlockKernel final : public Kernel, public KernelOfRows {
 public:
  explicit RowBlockKernel(const RowBlocks& blocks)
      : rows_(blocks.rows), height_(blocks.height), task_bytes_(blocks.scratch_bytes) {
    for (const RowBlocks::Stage& stage : blocks.stages) {
      const std::vector<RowUse> uses = row_uses(stage.work, rows_).value();
      Stage& added = stages_.emplace_back();
      for (size_t i = 0; i < uses.size(); ++i) {
        const RowBlocks::Pointer pointer = stage.pointers[i];
        added.pointers.push_back({pointer, pointer.operand >= 0 ? uses[i].stride : 0});
      }
      std::visit([&](const auto& work) { cut(work, uses, added); }, stage.work);
    }
  }

  void run(void* const* pointers) const override { run(pointers, rows_); }

  void run(void* const* pointers, int64_t rows) const override {
    const int64_t blocks = divide_up(rows, height_);
    const double share = static_cast<double>(rows) / static_cast<double>(rows_);
    const int64_t tasks = task_count(useful_tasks(cycles_ * share, blocks));
    thread_local Scratch scratch;  // The stages use workspace().
    char* memory = scratch.at_least(tasks * task_bytes_);
    for (const auto& [kernel, from, to] : copies_) {
      for (int64_t task = 0; task < tasks; ++task) {
        char* own = memory + task * task_bytes_;
        kernel->run(std::array<void*, 2>{find(from, pointers, own), own + to}.data());
      }
    }
    const auto run_task = [&](int64_t task) {
      run_blocks(pointers, memory + task * task_bytes_, blocks * task / tasks * height_,
                 std::min(blocks * (task + 1) / tasks * height_, rows));
    };
    tasks == 1 ? run_task(0) : run_tasks(tasks, run_task);
    for (const Sum& sum : sums_) {
      if (sum.element == Element::F64) {
        finish<double, double>(sum, pointers, memory, tasks);
      } else if (sum.part >= 0) {
        finish<float, double>(sum, pointers, memory, tasks);
      } else {
        finish<float, float>(sum, pointers, memory, tasks);
      }
    }
  }

 private:
  struct Moving {
    RowBlocks::Pointer start;
    int64_t stride = 0;
  };

  struct Stage {
    std::array<std::unique_ptr<const Kernel>, 2> kernels;  // For a full row block, and for the last
    std::unique_ptr<const KernelOfRows> any_last;  // Takes the second one's place, under kAnyRows
    std::vector<Moving> pointers;
  };

  // Each task keeps a total. A product adds to it, but a region stores each row block's part, which
  // is then added in doubles.
  struct Sum {
    Element element;
    int64_t count, total, total_bytes, part = -1;
    RowBlocks::Pointer out, addend;
  };

  // A transposed weight, which is put in rows once and not for every row block.
  struct Copy {
    std::unique_ptr<const Kernel> kernel;
    RowBlocks::Pointer from;
    int64_t to;
  };

  int64_t reserve(int64_t bytes) {
    return std::exchange(task_bytes_, task_bytes_ + round_up(bytes, kCacheLine));
  }

  template <class Description>
  void prepare_both(Stage& stage, const Description& work, int64_t& rows) const {
    if (rows_ == kAnyRows) stage.any_last = prepare_for_any_rows(work);
    rows = height_;
    stage.kernels[0] = prepare(work);
    rows = rows_ % height_;
    if (rows != 0 && !stage.any_last) stage.kernels[1] = prepare(work);
  }

  void cut(Region region, const std::vector<RowUse>& uses, Stage& stage) {
    for (size_t i = region.inputs.size(); i < uses.size(); ++i) {
      if (uses[i].stride != 0) continue;
      const Element element = region.outputs[i - region.inputs.size()].access.element;
      const int64_t count = uses[i].span / element_bytes(element);
      const int64_t bytes = count * element_bytes(Element::F64);
      RowBlocks::Pointer& out = stage.pointers[i].start;
      sums_.push_back({element, count, reserve(bytes), bytes, reserve(uses[i].span), out});
      out = {RowBlocks::kScratch, sums_.back().part};
    }
    double elements = 1;
    for (const int64_t size : region.shape) elements *= static_cast<double>(size);
    cycles_ += estimate_cycles(region) * elements / lanes(region.compute);
    region.may_overwrite = false;
    prepare_both(stage, region, region.shape[0]);
  }

  void cut(Product p, const std::vector<RowUse>& uses, Stage& stage) {
    cycles_ += static_cast<double>(p.m * p.n) * static_cast<double>(p.k) / 2 / lanes(p.element);
    if (p.m == rows_) {
      if (p.right[2] != 1 && p.n > 1) copy_in_rows(p, stage.pointers[1].start);
      prepare_both(stage, p, p.m);
      return;
    }
    const int64_t bytes = uses[kResult].span;
    sums_.push_back({p.element, p.m * p.n, reserve(bytes), bytes, -1, stage.pointers[kResult].start,
                     stage.pointers[kAddend].start});
    stage.pointers[kAddend] = stage.pointers[kResult] = {{RowBlocks::kScratch, sums_.back().total}};
    p.has_addend = true;
    p.addend = {0, p.n, 1};
    prepare_both(stage, p, p.k);
  }

  void copy_in_rows(Product& p, RowBlocks::Pointer& right) {
    if (static_cast<double>(p.n) < lanes(p.element)) return;  // Dot products read it as it is.
    const Region copy{p.element,
                      {p.k, p.n},
                      {{p.element, {p.right[1], p.right[2]}}},
                      {{Math::Load}},
                      {{0, {p.element, {p.n, 1}}}}};
    copies_.push_back({prepare(copy), right, reserve(p.k * p.n * element_bytes(p.element))});
    right = {RowBlocks::kScratch, copies_.back().to};
    p.right = {0, p.n, 1};
  }

  static double lanes(Element element) {
    return static_cast<double>(vector_bytes(routines().isa)) /
           static_cast<double>(element_bytes(element));
  }

  static char* find(RowBlocks::Pointer pointer, void* const* operands, char* scratch) {
    if (pointer.operand == RowBlocks::kAbsent) return nullptr;
    return (pointer.operand >= 0 ? static_cast<char*>(operands[pointer.operand]) : scratch) +
           pointer.offset;
  }

  void run_blocks(void* const* operands, char* scratch, int64_t begin, int64_t end) const {
    for (const Sum& sum : sums_) std::memset(scratch + sum.total, 0, sum.total_bytes);
    c10::SmallVector<void*, 64> pointers;
    for (int64_t row = begin; row < end; row += height_) {
      for (const Stage& stage : stages_) {
        pointers.clear();
        for (const auto& [start, stride] : stage.pointers) {
          pointers.push_back(find(start, operands, scratch) + row * stride);
        }
        const bool is_short = row + height_ > end;
        is_short&& stage.any_last ? stage.any_last->run(pointers.data(), end - row)
                                  : stage.kernels[is_short ? 1 : 0]->run(pointers.data());
      }
      for (const Sum& sum : sums_) {
        if (sum.part < 0) continue;
        sum.element == Element::F32 ? add_part<float>(sum, scratch)
                                    : add_part<double>(sum, scratch);
      }
    }
  }

  template <class T>
  static void add_part(const Sum& sum, char* scratch) {
    auto* total = reinterpret_cast<double*>(scratch + sum.total);
    const auto* part = reinterpret_cast<const T*>(scratch + sum.part);
#pragma omp simd
    for (int64_t i = 0; i < sum.count; ++i) total[i] += part[i];
  }

  // Adds in the order of the tasks, so that timing has no effect on the result.
  template <class T, class Total>
  void finish(const Sum& sum, void* const* operands, char* memory, int64_t tasks) const {
    auto* total = reinterpret_cast<Total*>(memory + sum.total);
    const auto add = [&](const auto* more) {
#pragma omp simd
      for (int64_t i = 0; i < sum.count; ++i) total[i] += more[i];
    };
    for (int64_t task = 1; task < tasks; ++task) {
      add(reinterpret_cast<const Total*>(memory + task * task_bytes_ + sum.total));
    }
    if (const char* addend = find(sum.addend, operands, memory)) {
      add(reinterpret_cast<const T*>(addend));
    }
    std::copy_n(total, sum.count, reinterpret_cast<T*>(find(sum.out, operands, memory)));
  }

  int64_t rows_, height_;
  int64_t task_bytes_;
  double cycles_ = 0;
  std::vector<Stage> stages_;
  std::vector<Sum> sums_;
  std::vector<Copy> copies_;
};

}  // namespace

std::optional<std::vector<RowUse>> row_uses(const Work& work, int64_t rows) {
  return std::visit([&](const auto& what) { return uses_of(what, rows); }, work);
}

std::unique_ptr<const Kernel> prepare(const RowBlocks& blocks) {
  return std::make_unique<RowBlockKernel>(blocks);
}

std::unique_ptr<const KernelOfRows> prepare_for_any_rows(const RowBlocks& blocks) {
  return std::make_unique<RowBlockKernel>(blocks);
}

}  // namespace anf::kernels::cpu
