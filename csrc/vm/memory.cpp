#include "vm/memory.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <array>
#include <mutex>

namespace anf::vm {
namespace {

constexpr int64_t kLineBytes = sizeof(Block);

int64_t lines_of(int64_t bytes) { return (bytes + kLineBytes - 1) / kLineBytes; }

struct ThreadSpares {
  std::array<Block*, kMaxBlockBytes / kLineBytes + 1> blocks{};  // By their count of lines.
  int64_t bytes = 0;
  std::vector<Workspace::Area> workspaces;  // A stack, since a callback may start another run.

  void free_blocks() {
    for (Block*& first : blocks) {
      while (first) c10::free_cpu(std::exchange(first, first->next));
    }
    bytes = 0;
  }
};

// Null before the thread's first run and after its end, which a tape may outlive.
thread_local ThreadSpares* thread_spares = nullptr;

ThreadSpares& start_thread() {
  constexpr auto kEnd = [](ThreadSpares* spares) {
    thread_spares = nullptr;
    spares->free_blocks();
    delete spares;
  };
  thread_local const std::unique_ptr<ThreadSpares, decltype(kEnd)> owner(new ThreadSpares());
  return *(thread_spares = owner.get());
}

// The memory of large tensors, which users hold too, and so any thread may give back.
class TensorMemory final : public c10::Allocator {
 public:
  static constexpr int64_t kLeastBytes = 16 << 10;

  static TensorMemory& instance() {
    static auto& memory = *new TensorMemory();  // Tensors may be freed at exit.
    return memory;
  }

  c10::DataPtr allocate(size_t bytes) override {
    Block* block = take(static_cast<int64_t>(bytes));
    if (!block) block = new (c10::alloc_cpu(kLineBytes + bytes)) Block();
    block->bytes = static_cast<int64_t>(bytes);
    c10::profiledCPUMemoryReporter().New(block->data(), bytes);
    return {block->data(), block->data(), give_back, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return give_back; }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  void free_all() {
    const std::scoped_lock lock(mutex_);
    shrink_to(0);
  }

 private:
  // Neither this nor give_back waits for the lock, which a fork may have left taken.
  Block* take(int64_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return nullptr;
    const auto found = std::ranges::find(spare_.rbegin(), spare_.rend(), bytes, &Block::bytes);
    if (found == spare_.rend()) return nullptr;
    Block* block = *found;
    spare_.erase(std::next(found).base());
    bytes_ -= bytes;
    return block;
  }

  static void give_back(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    Block* block = static_cast<Block*>(data) - 1;
    TensorMemory& self = instance();
    const std::unique_lock lock(self.mutex_, std::try_to_lock);
    if (!lock || block->bytes < kLeastBytes || block->bytes > kSpareTensorBytes / 2) {
      return c10::free_cpu(block);
    }
    self.shrink_to(kSpareTensorBytes - block->bytes);
    self.spare_.push_back(block);
    self.bytes_ += block->bytes;
  }

  void shrink_to(int64_t bytes) {
    for (; bytes_ > bytes; spare_.pop_front()) {
      bytes_ -= spare_.front()->bytes;
      c10::free_cpu(spare_.front());
    }
  }

  std::mutex mutex_;
  std::deque<Block*> spare_;  // The oldest comes first.
  int64_t bytes_ = 0;
};

}  // namespace

Block* Block::make(int64_t bytes) {
  const int64_t lines = lines_of(bytes);
  ThreadSpares* spares = thread_spares;
  Block* block = spares ? spares->blocks[lines] : nullptr;
  if (block) {
    spares->blocks[lines] = block->next;
    spares->bytes -= (lines + 1) * kLineBytes;
    block->references.store(1, std::memory_order_relaxed);
  } else {
    block = new (c10::alloc_cpu((lines + 1) * kLineBytes)) Block();
  }
  block->bytes = bytes;
  return block;
}

void Block::free() noexcept {
  ThreadSpares* spares = thread_spares;
  if (!spares) return c10::free_cpu(this);
  // All go, or sizes that are out of use would keep their place for ever.
  if (spares->bytes >= kSpareBlockBytes) spares->free_blocks();
  const int64_t lines = lines_of(bytes);
  spares->bytes += (lines + 1) * kLineBytes;
  next = std::exchange(spares->blocks[lines], this);
}

at::Tensor allocate(const TensorType& type) {
  const Shape& strides = type.strides.value();
  if (!type.device.is_cpu()) {
    return at::empty_strided(type.sizes, strides, at::device(type.device).dtype(type.dtype));
  }
  const auto bytes = type.numel() * static_cast<int64_t>(c10::elementSize(type.dtype));
  c10::Allocator* allocator =
      bytes < TensorMemory::kLeastBytes ? c10::GetCPUAllocator() : &TensorMemory::instance();
  return at::detail::empty_strided_generic(type.sizes, strides, allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CPU), type.dtype);
}

Workspace::Workspace(int64_t bytes) {
  if (std::vector<Area>& spare = start_thread().workspaces; !spare.empty()) {
    area_ = std::move(spare.back());
    spare.pop_back();
  }
  if (area_.bytes < bytes) area_ = {{c10::alloc_cpu(bytes), c10::free_cpu}, bytes};
}

Workspace::~Workspace() { thread_spares->workspaces.push_back(std::move(area_)); }

void free_spare_memory() {
  start_thread().free_blocks();
  thread_spares->workspaces.clear();
  TensorMemory::instance().free_all();
}

}  // namespace anf::vm
