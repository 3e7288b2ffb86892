#include "kernels/cpu/row_blocks.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/region.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace {

using Base = RowBlocks::Pointer::Base;

// The product for a block of one row.
Product for_one_row(SymbolicProduct product, int64_t height) {
  for (Size* size : {&product.m, &product.k}) {
    if (size->is_symbolic()) *size = divide_exactly(*size, share_of_rows(height)).value();
  }
  return evaluate(product);
}

// This runs for the last block of every call, so it does no arithmetic on symbols.
Product with_rows(const SymbolicProduct& described, Product one_row, int64_t rows) {
  if (described.m.is_symbolic()) one_row.m *= rows;
  if (described.k.is_symbolic()) one_row.k *= rows;
  return one_row;
}

// What the kernels of some row blocks have in common, whatever the symbols are.
struct BlockPlan {
  struct Stage {
    size_t first_word = 0;  // Its pointers start there, and the count of rows follows them.
    const Procedure* procedure = nullptr;
    std::unique_ptr<const Kernel> product;  // For a full block.
    TransposeRoutine transpose = nullptr;
    Product one_row{};
  };

  BlockPlan(RowBlocks described, Procedures& procedures) : blocks(std::move(described)) {
    const double count = static_cast<double>(divide_up(blocks.rows.hint(), blocks.height));
    for (const RowBlocks::Stage& stage : blocks.stages) {
      Stage& added = stages.emplace_back(Stage{words});
      for (const RowBlocks::Pointer& pointer : stage.pointers) {
        const bool is_index =
            std::holds_alternative<Indexed>(stage.work) && words == added.first_word + 1;
        const int64_t stride = is_index ? int64_t{sizeof(int64_t)} : pointer.stride;
        if (stride != 0) moving.emplace_back(words, stride * blocks.height);
        ++words;
      }
      ++words;
      if (const auto* region = std::get_if<SymbolicRegion>(&stage.work)) {
        std::vector<bool> totals;
        for (const auto& pointer : std::span(stage.pointers).last(region->outputs.size()))
          totals.push_back(pointer.base == Base::Total);
        Shape none;
        added.procedure = &procedures.add(write_function(*region, totals, none),
                                          count * estimate_cycles(*region));
      } else if (const auto* product = std::get_if<SymbolicProduct>(&stage.work)) {
        added.one_row = for_one_row(*product, blocks.height);
        added.product = prepare(with_rows(*product, added.one_row, blocks.height));
      } else if (const auto* turn = std::get_if<Transposition>(&stage.work)) {
        added.transpose = routines().transpose(turn->element_bytes, turn->to_planes);
      } else {
        indexed.push_back(stages.size() - 1);
      }
    }
  }

  RowBlocks blocks;
  std::vector<Stage> stages;
  size_t words = 0;
  std::vector<std::pair<size_t, int64_t>> moving;  // Words, and their bytes from block to block.
  std::vector<size_t> indexed;                     // Stages.
};

class RowBlockKernel final : public Kernel {
 public:
  RowBlockKernel(std::shared_ptr<const BlockPlan> plan, SymbolValues values)
      : plan_(std::move(plan)),
        blocks_(plan_->blocks),
        rows_(blocks_.rows.at(values)),
        task_bytes_(blocks_.scratch_bytes) {
    words_ = reserve(static_cast<int64_t>(8 * plan_->words));
    for (const RowBlocks::Sum& sum : blocks_.sums) {
      const int64_t count = sum.count.at(values);
      totals_.push_back({count, reserve(count * element_bytes(sum.total))});
    }
    for (const size_t stage : plan_->indexed)
      table_rows_.push_back(std::get<Indexed>(blocks_.stages[stage].work).table_rows.at(values));
  }

  void run(void* const* operands) const override {
    const std::vector<std::vector<int64_t>> copies = check_indices(operands);
    const int64_t height = blocks_.height;
    const int64_t count = divide_up(rows_, height);
    const int64_t tasks =
        task_count(useful_tasks(blocks_.cycles_per_row * static_cast<double>(rows_), count));
    thread_local Scratch scratch;  // The stages use workspace().
    char* const memory = scratch.at_least(tasks * task_bytes_);
    const auto run_task = [&](int64_t task) {
      const int64_t begin = count * task / tasks * height;
      void** words = start_task(operands, memory + task * task_bytes_, begin);
      for (size_t i = 0; i < copies.size(); ++i) {
        if (copies[i].empty()) continue;
        words[plan_->stages[plan_->indexed[i]].first_word + 1] =
            const_cast<int64_t*>(copies[i].data() + begin);
      }
      run_blocks(words, std::min(count * (task + 1) / tasks * height, rows_) - begin);
    };
    tasks == 1 ? run_task(0) : run_tasks(tasks, run_task);
    for (size_t i = 0; i < totals_.size(); ++i) {
      if (blocks_.sums[i].element == Element::F64) {
        finish<double, double>(i, operands, memory, tasks);
      } else if (blocks_.sums[i].total == Element::F64) {
        finish<float, double>(i, operands, memory, tasks);
      } else {
        finish<float, float>(i, operands, memory, tasks);
      }
    }
  }

 private:
  struct Total {
    int64_t count, offset;
  };

  int64_t reserve(int64_t bytes) {
    return std::exchange(task_bytes_, task_bytes_ + round_up(bytes, kCacheLine));
  }

  char* find(const RowBlocks::Pointer& pointer, void* const* operands, char* own) const {
    if (pointer.base == Base::Absent) return nullptr;
    if (pointer.base == Base::Operand)
      return static_cast<char*>(operands[pointer.index]) + pointer.offset;
    return own + pointer.offset + (pointer.base == Base::Total ? totals_[pointer.index].offset : 0);
  }

  // Before anything is written, and on the thread that may throw. A stage whose indices lie apart,
  // or count from the end, gets a plain copy of them.
  std::vector<std::vector<int64_t>> check_indices(void* const* operands) const {
    std::vector<std::vector<int64_t>> copies;
    for (size_t i = 0; i < plan_->indexed.size(); ++i) {
      const RowBlocks::Stage& stage = blocks_.stages[plan_->indexed[i]];
      const auto& work = std::get<Indexed>(stage.work);
      const auto* indices = reinterpret_cast<int64_t*>(find(stage.pointers[1], operands, nullptr));
      const int64_t end = table_rows_[i];
      if (work.index_stride == 1 && are_below({indices, rows_}, end)) continue;
      copies.resize(i + 1);
      copies[i].resize(rows_);
      for (int64_t row = 0; row < rows_; ++row) {
        const int64_t index = indices[row * work.index_stride];
        if (index >= end || index < (work.wraps ? -end : 0)) work.raise(index, end);
        copies[i][row] = index < 0 ? index + end : index;
      }
    }
    return copies;
  }

  // Gives every stage's arguments, for the block that starts at `row`.
  void** start_task(void* const* operands, char* own, int64_t row) const {
    for (size_t i = 0; i < totals_.size(); ++i)
      std::memset(own + totals_[i].offset, 0,
                  totals_[i].count * element_bytes(blocks_.sums[i].total));
    for (const auto& [work, rows, from, to] : blocks_.copies) {
      routines().transpose(work.element_bytes, true)(work, rows, find(to, operands, own),
                                                     find(from, operands, own));
    }
    void** const words = reinterpret_cast<void**>(own + words_);
    void** next = words;
    for (const RowBlocks::Stage& stage : blocks_.stages) {
      for (const RowBlocks::Pointer& pointer : stage.pointers)
        *next++ = find(pointer, operands, own) + row * pointer.stride;
      *next++ = std::bit_cast<void*>(blocks_.height);
    }
    return words;
  }

  void run_blocks(void** words, int64_t left) const {
    for (; left > 0; left -= blocks_.height) {
      const int64_t rows = std::min(left, blocks_.height);
      for (size_t i = 0; i < plan_->stages.size(); ++i) run_stage(i, words, rows);
      for (const auto& [word, bytes] : plan_->moving)
        words[word] = static_cast<char*>(words[word]) + bytes;
    }
  }

  void run_stage(size_t index, void** words, int64_t rows) const {
    const BlockPlan::Stage& stage = plan_->stages[index];
    const RowBlocks::Stage& described = blocks_.stages[index];
    void** x = words + stage.first_word;
    const bool is_full = rows == blocks_.height;
    if (stage.procedure) {
      if (!is_full) x[described.pointers.size()] = std::bit_cast<void*>(rows);
      (*stage.procedure)(x);
    } else if (stage.transpose) {
      stage.transpose(std::get<Transposition>(described.work), rows, x[1], x[0]);
    } else if (stage.product) {
      const auto& product = std::get<SymbolicProduct>(described.work);
      const bool is_same = is_full || (!product.m.is_symbolic() && !product.k.is_symbolic());
      is_same ? stage.product->run(x) : prepare(with_rows(product, stage.one_row, rows))->run(x);
    } else {
      const auto& work = std::get<Indexed>(described.work);
      const Picks picks{static_cast<const int64_t*>(x[1]), rows, work.width};
      routines().picks(work.element, work.adds)(picks, x[work.adds ? 3 : 2], x[work.adds ? 2 : 0]);
    }
  }

  // Adds in the order of the tasks, so that timing has no effect on the result.
  template <class T, class Wide>
  void finish(size_t index, void* const* operands, char* memory, int64_t tasks) const {
    const RowBlocks::Sum& sum = blocks_.sums[index];
    const int64_t count = totals_[index].count;
    char* const first = memory + totals_[index].offset;
    auto* total = reinterpret_cast<Wide*>(first);
    const auto add = [&](const auto* more) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) total[i] += more[i];
    };
    for (int64_t task = 1; task < tasks; ++task)
      add(reinterpret_cast<const Wide*>(first + task * task_bytes_));
    if (const char* addend = find(sum.addend, operands, memory))
      add(reinterpret_cast<const T*>(addend));
    std::copy_n(total, count, reinterpret_cast<T*>(find(sum.out, operands, memory)));
  }

  std::shared_ptr<const BlockPlan> plan_;
  const RowBlocks& blocks_;
  int64_t rows_;
  int64_t task_bytes_;
  int64_t words_;  // Where a task keeps them.
  c10::SmallVector<Total, 8> totals_;
  c10::SmallVector<int64_t, 4> table_rows_;
};

}  // namespace

KernelMaker prepare(RowBlocks blocks, Procedures& procedures) {
  const auto plan = std::make_shared<const BlockPlan>(std::move(blocks), procedures);
  return
      [plan](SymbolValues values) { return std::make_shared<const RowBlockKernel>(plan, values); };
}

}  // namespace anf::kernels::cpu
