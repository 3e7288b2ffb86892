// Shares attention's heads among threads.
#include <array>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/tasks.h"

namespace anf::kernels::cpu {
namespace {

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const Attention& work)
      : work_(work), routine_(routines().attention(work.element)) {
    const int64_t lanes = vector_bytes(routines().isa) / element_bytes(work.element);
    const int64_t heads = work.batch * work.heads;
    const int64_t vectors = work.queries * divide_up(work.keys, lanes) * work.width;
    useful_tasks_ = useful_tasks(static_cast<double>(heads) * static_cast<double>(vectors), heads);
    scratch_bytes_ = 2 * (round_up(work.width, lanes) + kAttentionRows) *
                     round_up(work.keys, lanes) * element_bytes(work.element);
  }

  void run(void* const* pointers) const override {
    const int64_t heads = work_.batch * work_.heads;
    const int64_t tasks = task_count(useful_tasks_);
    run_tasks(tasks, [&](int64_t task) {
      for (int64_t head = heads * task / tasks; head < heads * (task + 1) / tasks; ++head) {
        run_head(pointers, head / work_.heads, head % work_.heads);
      }
    });
  }

 private:
  void run_head(void* const* pointers, int64_t batch, int64_t head) const {
    thread_local Scratch scratch;  // The products use workspace().
    std::array<void*, 9> own{};
    for (size_t i = 0; i < work_.strides.size(); ++i) {
      const int64_t offset = batch * work_.strides[i][0] + head * work_.strides[i][1];
      own.at(i) = static_cast<char*>(pointers[i]) + offset * element_bytes(work_.element);
    }
    routine_(work_, own.data(), scratch.at_least(scratch_bytes_));
  }

  Attention work_;
  AttentionRoutine routine_;
  int64_t useful_tasks_ = 1;
  int64_t scratch_bytes_ = 0;
};

}  // namespace

std::unique_ptr<const Kernel> prepare(const Attention& attention) {
  return std::make_unique<AttentionKernel>(attention);
}

}  // namespace anf::kernels::cpu
