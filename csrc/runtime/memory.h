// Where the VM's results live, and what is kept of that memory to be used again.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <bit>

#include "runtime/layout.h"

namespace anf::vm {

inline constexpr int64_t kSpareBlockBytes = 16 << 20;   // For each thread.
inline constexpr int64_t kSpareTensorBytes = 64 << 20;  // For the process.

// The memory of a small value, which follows it. A tensor would cost three allocations, which is
// more than most kernels in a loop do.
struct alignas(64) Block {
  // Uninitialised, with one reference.
  static Block* make(int64_t bytes, bool varies = false);
  static Block* make_new(int64_t bytes, int64_t lines);

  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
  bool is_shared() const { return references.load(std::memory_order_acquire) != 1; }
  void retain() { references.fetch_add(1, std::memory_order_relaxed); }
  // Says whether that was the last reference.
  bool drop() { return !is_shared() || references.fetch_sub(1, std::memory_order_acq_rel) == 1; }
  void release() noexcept {
    if (drop()) free();
  }
  void free() noexcept;

  std::atomic<uint32_t> references = 1;
  int64_t bytes = 0;
  int64_t lines = 0;      // That it has room for.
  Block* next = nullptr;  // While it is spare.
};

// The blocks that one thread has freed. Finding them costs more than using them, so code that
// makes or frees many holds on to them.
class SpareBlocks {
 public:
  // Null before the thread's first run and after its end, which a list of residuals may outlive.
  static SpareBlocks* of_this_thread();

  Block* take(int64_t bytes, bool varies) {
    const int64_t lines = lines_of(bytes, varies);
    Block*& first = firsts_[lines];
    if (!first) return Block::make_new(bytes, lines);
    Block* block = std::exchange(first, first->next);
    __builtin_prefetch(first, 1);
    lines_ -= lines + 1;
    block->references.store(1, std::memory_order_relaxed);
    block->bytes = bytes;
    return block;
  }

  void keep(Block* block) noexcept {
    // All go, or sizes that are out of use would keep their place for ever.
    if (lines_ >= kSpareBlockBytes / kLineBytes) free_all();
    lines_ += block->lines + 1;
    block->next = std::exchange(firsts_[block->lines], block);
  }

  void free_all() noexcept;

  static constexpr int64_t kLineBytes = sizeof(Block);
  // Sizes that vary are rounded up, so that few blocks serve them all and stay in the cache: to a
  // power of two or, past a megabyte, by at most an eighth.
  static int64_t lines_of(int64_t bytes, bool varies) {
    const int64_t lines = (bytes + kLineBytes - 1) / kLineBytes;
    if (!varies) return lines;
    const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(lines)));
    const int64_t unit = bytes > (1 << 20) ? power / 16 : power;
    return (lines + unit - 1) / unit * unit;
  }

 private:
  std::array<Block*, kMaxBlockBytes / kLineBytes + 1> firsts_{};  // By their count of lines.
  int64_t lines_ = 0;
};

// An uninitialised tensor, which nothing else holds. It takes memory that an earlier one gave back,
// since fresh pages cost more than filling them does.
at::Tensor allocate(const Layout& layout);
// A contiguous one on the CPU, whose sizes may be others next time.
at::Tensor allocate(DType dtype, c10::IntArrayRef sizes);

// Planned memory for one run. Each thread keeps its own, so a warm run allocates nothing.
class Workspace {
 public:
  explicit Workspace(int64_t bytes);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  std::byte* data() const { return static_cast<std::byte*>(area_.memory.get()); }
  SpareBlocks& blocks() const { return *blocks_; }

  struct Area {
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, nullptr};
    int64_t bytes = 0;
  };

 private:
  Area area_;
  SpareBlocks* blocks_;
};

// Frees the spare tensors' memory, and this thread's spare blocks and workspaces.
void free_spare_memory();

}  // namespace anf::vm
