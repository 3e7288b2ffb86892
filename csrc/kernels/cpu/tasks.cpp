#include "kernels/cpu/tasks.h"

#include <ATen/Parallel.h>
#include <pthread.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include <algorithm>
#include <vector>

namespace anf::kernels::cpu {

#ifdef _OPENMP
namespace {

// A forked child would wait for ever for OpenMP's threads, which it doesn't inherit. We use them
// for smaller work than eager does, so they are stopped before a fork. Each process then starts its
// own.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace
#endif

int64_t useful_tasks(double cycles, int64_t parts) {
  // A shorter task gains less than it costs to wake a core and to move the data to its cache.
  constexpr double kLeastCycles = 40'000;
  return static_cast<int64_t>(
      std::clamp(cycles / kLeastCycles, 1.0, static_cast<double>(std::max<int64_t>(parts, 1))));
}

int64_t task_count(int64_t useful) {
  return useful == 1 ? 1 : std::min<int64_t>(useful, at::get_num_threads());
}

void run_tasks(int64_t tasks, c10::function_ref<void(int64_t)> task) {
  at::parallel_for(0, tasks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) task(i);
  });
}

char* Scratch::at_least(int64_t bytes) {
  const auto needed = static_cast<size_t>(divide_up(bytes, kCacheLine));
  if (lines_.size() < needed) lines_ = std::vector<Line>(needed);
  return reinterpret_cast<char*>(lines_.data());
}

char* workspace(int64_t bytes) {
  thread_local Scratch scratch;
  return scratch.at_least(bytes);
}

}  // namespace anf::kernels::cpu
