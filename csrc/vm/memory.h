// Where the VM's results live, and what is kept of that memory to be used again.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

#include "vm/layout.h"

namespace anf::vm {

inline constexpr int64_t kSpareBlockBytes = 16 << 20;   // For each thread.
inline constexpr int64_t kSpareTensorBytes = 64 << 20;  // For the process.

// The memory of a small value, which follows it. A tensor would cost three allocations, which is
// more than most kernels in a loop do.
struct alignas(64) Block {
  // Uninitialised, with one reference.
  static Block* make(int64_t bytes);

  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
  bool is_shared() const { return references.load(std::memory_order_acquire) != 1; }
  void retain() { references.fetch_add(1, std::memory_order_relaxed); }
  void release() noexcept {
    if (!is_shared() || references.fetch_sub(1, std::memory_order_acq_rel) == 1) free();
  }
  void free() noexcept;

  std::atomic<uint32_t> references = 1;
  int64_t bytes = 0;
  Block* next = nullptr;  // While it is spare.
};

// An uninitialised tensor, which nothing else holds. A large one takes memory that an earlier one
// gave back, since fresh pages cost more than filling them does.
at::Tensor allocate(const TensorType& type);

// Planned memory for one run. Each thread keeps its own, so a warm run allocates nothing.
class Workspace {
 public:
  explicit Workspace(int64_t bytes);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  std::byte* data() const { return static_cast<std::byte*>(area_.memory.get()); }

  struct Area {
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, nullptr};
    int64_t bytes = 0;
  };

 private:
  Area area_;
};

// Frees the spare tensors' memory, and this thread's spare blocks and workspaces.
void free_spare_memory();

}  // namespace anf::vm
