// Cutting work into tasks for ATen's threads, and memory for a task to work in.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace anf::kernels::cpu {

constexpr int64_t kCacheLine = 64;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// The most tasks worth starting for work that takes about so many cycles and has so many parts.
int64_t useful_tasks(double cycles, int64_t parts);

// `useful` or the number of threads, whichever is less.
int64_t task_count(int64_t useful);

void run_tasks(int64_t tasks, c10::function_ref<void(int64_t)> task);

// The calling thread's buffer, aligned to a cache line. The next call invalidates it.
char* workspace(int64_t bytes);

}  // namespace anf::kernels::cpu
