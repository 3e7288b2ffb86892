#include "runtime/memory.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <array>
#include <mutex>

namespace anf::vm {
namespace {

constexpr int64_t kLineBytes = SpareBlocks::kLineBytes;

struct ThreadSpares : SpareBlocks {
  std::vector<Workspace::Area> workspaces;  // A stack, since a callback may start another run.
};

thread_local ThreadSpares* thread_spares = nullptr;

ThreadSpares& start_thread() {
  if (ThreadSpares* spares = thread_spares) return *spares;
  constexpr auto kEnd = [](ThreadSpares* spares) {
    thread_spares = nullptr;
    spares->free_all();
    delete spares;
  };
  thread_local const std::unique_ptr<ThreadSpares, decltype(kEnd)> owner(new ThreadSpares());
  return *(thread_spares = owner.get());
}

// The memory of tensors, which users hold too, and so any thread may give back. Small ones are left
// with that thread's spare blocks.
class TensorMemory final : public c10::Allocator {
 public:
  static TensorMemory& instance() {
    static auto& memory = *new TensorMemory();  // Tensors may be freed at exit.
    return memory;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const auto size = static_cast<int64_t>(bytes);
    Block* block = size < kLeastBytes ? Block::make(size) : take(size);
    if (!block) block = Block::make_new(size);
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
  static constexpr int64_t kLeastBytes = 16 << 10;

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
    if (block->bytes < kLeastBytes) return block->free();
    TensorMemory& self = instance();
    const std::unique_lock lock(self.mutex_, std::try_to_lock);
    if (!lock || block->bytes > kSpareTensorBytes / 2) return c10::free_cpu(block);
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

SpareBlocks* SpareBlocks::of_this_thread() { return thread_spares; }

void SpareBlocks::free_all() noexcept {
  for (Block*& first : firsts_) {
    while (first) c10::free_cpu(std::exchange(first, first->next));
  }
  lines_ = 0;
}

Block* Block::make(int64_t bytes) {
  SpareBlocks* spares = thread_spares;
  return spares ? spares->take(bytes) : make_new(bytes);
}

Block* Block::make_new(int64_t bytes) {
  return new (c10::alloc_cpu((SpareBlocks::lines_of(bytes) + 1) * kLineBytes))
      Block{.bytes = bytes};
}

void Block::free() noexcept {
  SpareBlocks* spares = thread_spares;
  spares ? spares->keep(this) : c10::free_cpu(this);
}

at::Tensor allocate(const TensorType& type) {
  const Shape& strides = type.strides.value();
  if (!type.device.is_cpu()) {
    return at::empty_strided(type.sizes, strides, at::device(type.device).dtype(type.dtype));
  }
  c10::Allocator* allocator =
      type.numel() == 0 ? c10::GetCPUAllocator() : &TensorMemory::instance();
  return at::detail::empty_strided_generic(type.sizes, strides, allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CPU), type.dtype);
}

Workspace::Workspace(int64_t bytes) : blocks_(&start_thread()) {
  if (std::vector<Area>& spare = thread_spares->workspaces; !spare.empty()) {
    area_ = std::move(spare.back());
    spare.pop_back();
  }
  if (area_.bytes < bytes) area_ = {{c10::alloc_cpu(bytes), c10::free_cpu}, bytes};
}

Workspace::~Workspace() { thread_spares->workspaces.push_back(std::move(area_)); }

void free_spare_memory() {
  start_thread().free_all();
  thread_spares->workspaces.clear();
  TensorMemory::instance().free_all();
}

}  // namespace anf::vm
