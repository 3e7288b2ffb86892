// Cutting work into tasks for ATen's threads, and memory for a task to work in.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <vector>

namespace anf::kernels::cpu {

constexpr int64_t kCacheLine = 64;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// The most tasks worth starting for work that takes about so many cycles and has so many parts.
int64_t useful_tasks(double cycles, int64_t parts);

// `useful` or the number of threads, whichever is less.
int64_t task_count(int64_t useful);

void run_tasks(int64_t tasks, c10::function_ref<void(int64_t)> task);

// Memory that only grows, aligned to a cache line. Each call invalidates the last one's.
class Scratch {
 public:
  char* at_least(int64_t bytes);

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };

  std::vector<Line> lines_;
};

// From the calling thread's Scratch, for a kernel that calls no other.
char* workspace(int64_t bytes);

}  // namespace anf::kernels::cpu
