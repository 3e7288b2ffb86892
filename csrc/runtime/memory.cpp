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
class TensorMemory {
 public:
  static TensorMemory& instance() {
    static auto& memory = *new TensorMemory();  // Tensors may be freed at exit.
    return memory;
  }

  c10::DataPtr allocate(int64_t bytes, bool varies) {
    const int64_t lines = SpareBlocks::lines_of(bytes, varies);
    Block* block = lines < kLeastLines ? Block::make(bytes, varies) : take(lines);
    if (!block) block = Block::make_new(bytes, lines);
    c10::profiledCPUMemoryReporter().New(block->data(), bytes);
    return {block->data(), block->data(), give_back, c10::kCPU};
  }

  void free_all() {
    const std::scoped_lock lock(mutex_);
    shrink_to(0);
  }

  static void give_back(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    Block* block = static_cast<Block*>(data) - 1;
    if (block->lines < kLeastLines) return block->free();
    TensorMemory& self = instance();
    const std::unique_lock lock(self.mutex_, std::try_to_lock);
    if (!lock || block->lines > kMostLines / 2) return c10::free_cpu(block);
    self.shrink_to(kMostLines - block->lines);
    self.spare_.push_back(block);
    self.lines_ += block->lines;
  }

 private:
  static constexpr int64_t kLeastLines = (16 << 10) / kLineBytes;
  static constexpr int64_t kMostLines = kSpareTensorBytes / kLineBytes;

  // Neither this nor give_back waits for the lock, which a fork may have left taken.
  Block* take(int64_t lines) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return nullptr;
    const auto found = std::ranges::find(spare_.rbegin(), spare_.rend(), lines, &Block::lines);
    if (found == spare_.rend()) return nullptr;
    Block* block = *found;
    spare_.erase(std::next(found).base());
    lines_ -= lines;
    return block;
  }

  void shrink_to(int64_t lines) {
    for (; lines_ > lines; spare_.pop_front()) {
      lines_ -= spare_.front()->lines;
      c10::free_cpu(spare_.front());
    }
  }

  std::mutex mutex_;
  std::deque<Block*> spare_;  // The oldest comes first.
  int64_t lines_ = 0;
};

template <bool kVaries>
struct TensorAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return TensorMemory::instance().allocate(static_cast<int64_t>(bytes), kVaries);
  }
  c10::DeleterFnPtr raw_deleter() const override { return TensorMemory::give_back; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

c10::Allocator* allocator_for(int64_t elements, bool varies) {
  // Never freed, since a tensor may be resized at exit.
  static c10::Allocator* const exact = new TensorAllocator<false>();
  static c10::Allocator* const rounded = new TensorAllocator<true>();
  if (elements == 0) return c10::GetCPUAllocator();
  return varies ? rounded : exact;
}

}  // namespace

SpareBlocks* SpareBlocks::of_this_thread() { return thread_spares; }

void SpareBlocks::free_all() noexcept {
  for (Block*& first : firsts_) {
    while (first) c10::free_cpu(std::exchange(first, first->next));
  }
  lines_ = 0;
}

Block* Block::make(int64_t bytes, bool varies) {
  SpareBlocks* spares = thread_spares;
  return spares ? spares->take(bytes, varies)
                : make_new(bytes, SpareBlocks::lines_of(bytes, varies));
}

Block* Block::make_new(int64_t bytes, int64_t lines) {
  return new (c10::alloc_cpu((lines + 1) * kLineBytes)) Block{.bytes = bytes, .lines = lines};
}

void Block::free() noexcept {
  SpareBlocks* spares = thread_spares;
  spares ? spares->keep(this) : c10::free_cpu(this);
}

at::Tensor allocate(const Layout& layout) {
  if (!layout.device.is_cpu()) {
    return at::empty_strided(layout.sizes, layout.strides,
                             at::device(layout.device).dtype(layout.dtype));
  }
  if (layout.elements == 0) return allocate(layout.dtype, layout.sizes);  // With no stride of 0.
  return at::detail::empty_strided_generic(
      layout.sizes, layout.strides, allocator_for(layout.elements, layout.varies),
      c10::DispatchKeySet(c10::DispatchKey::CPU), layout.dtype);
}

at::Tensor allocate(DType dtype, c10::IntArrayRef sizes) {
  return at::detail::empty_generic(sizes, allocator_for(c10::multiply_integers(sizes), true),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, std::nullopt);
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
