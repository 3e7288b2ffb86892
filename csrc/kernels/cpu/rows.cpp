// Shares the rows of a matrix among threads.
#include <algorithm>
#include <array>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace {

template <class T>
class RowKernel final : public Kernel {
 public:
  explicit RowKernel(const Rows& rows)
      : rows_(rows), routine_(routines().rows(rows.element, rows.math)) {
    const int64_t vectors =
        divide_up(rows.columns * element_bytes(rows.element), vector_bytes(routines().isa));
    useful_tasks_ = useful_tasks(static_cast<double>(rows.rows * (8 * vectors + 40)), rows.rows);
  }

  void run(void* const* pointers) const override {
    const int64_t tasks = task_count(useful_tasks_);
    if (rows_.math == RowMath::LayerNormBackward) {
      run_with_column_sums(pointers, tasks);
    } else if (tasks == 1) {
      routine_(rows_, pointers, 0, rows_.rows);
    } else {
      run_tasks(tasks, [&](int64_t task) {
        routine_(rows_, pointers, first_row(task, tasks), first_row(task + 1, tasks));
      });
    }
  }

 private:
  static constexpr int kFirstSum = 6;  // The pointers end with dweight and dbias.
  static constexpr int64_t kBlockRows = 64;

  [[nodiscard]] int64_t first_row(int64_t task, int64_t tasks) const {
    return rows_.rows * task / tasks;
  }

  // Blocks of rows are summed in T, and the blocks in double, so rounding errors do not pile up.
  void run_with_column_sums(void* const* pointers, int64_t tasks) const {
    const int64_t columns = rows_.columns;
    if (tasks == 1 && rows_.rows <= kBlockRows) {
      for (void* sum : {pointers[kFirstSum], pointers[kFirstSum + 1]}) {
        if (sum != nullptr) std::fill_n(static_cast<T*>(sum), columns, 0);
      }
      routine_(rows_, pointers, 0, rows_.rows);
      return;
    }
    std::vector<double> totals(tasks * 2 * columns);
    run_tasks(tasks, [&](int64_t task) {
      sum_blocks(pointers, first_row(task, tasks), first_row(task + 1, tasks),
                 &totals[task * 2 * columns]);
    });
    for (int64_t task = 1; task < tasks; ++task) {
      for (int64_t j = 0; j < 2 * columns; ++j) totals[j] += totals[task * 2 * columns + j];
    }
    for (const int i : {0, 1}) {
      T* sum = static_cast<T*>(pointers[kFirstSum + i]);
      if (sum != nullptr) std::copy_n(&totals[i * columns], columns, sum);
    }
  }

  void sum_blocks(void* const* pointers, int64_t begin, int64_t end, double* totals) const {
    const int64_t columns = rows_.columns;
    T* sums = reinterpret_cast<T*>(workspace(2 * columns * element_bytes(rows_.element)));
    std::array<void*, kFirstSum + 2> redirected{};
    std::copy_n(pointers, kFirstSum, redirected.begin());
    for (const int i : {0, 1}) {
      if (pointers[kFirstSum + i] != nullptr) redirected[kFirstSum + i] = sums + i * columns;
    }
    for (int64_t row = begin; row < end; row += kBlockRows) {
      std::fill_n(sums, 2 * columns, 0);
      routine_(rows_, redirected.data(), row, std::min(row + kBlockRows, end));
      for (int64_t j = 0; j < 2 * columns; ++j) totals[j] += sums[j];
    }
  }

  Rows rows_;
  RowRoutine routine_;
  int64_t useful_tasks_ = 1;
};

}  // namespace

std::unique_ptr<const Kernel> prepare(const Rows& rows) {
  if (rows.element == Element::F32) return std::make_unique<RowKernel<float>>(rows);
  return std::make_unique<RowKernel<double>>(rows);
}

}  // namespace anf::kernels::cpu
