#include <cstring>
#include <optional>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/walk.h"

namespace anf::kernels::cpu {
namespace {

class ConcatKernel final : public Kernel {
 public:
  explicit ConcatKernel(const Concat& concat) : element_bytes_(concat.element_bytes) {
    int64_t covered = 0;
    for (const Concat::Part& part : concat.parts) {
      int64_t count = 1;
      for (const int64_t size : part.sizes) count *= size;
      parts_.emplace_back(std::nullopt, part.offset * element_bytes_);
      if (count > 0) parts_.back().first.emplace(part.sizes, part.to, part.from);
      covered += count;
    }
    if (covered < concat.count) zeroed_bytes_ = concat.count * element_bytes_;
  }

  void run(void* const* pointers) const override {
    auto* out = static_cast<char*>(pointers[parts_.size()]);
    if (zeroed_bytes_ > 0) std::memset(out, 0, zeroed_bytes_);
    for (const auto& [walk, offset] : parts_) {
      if (walk) walk->copy(out + offset, *pointers, element_bytes_);
      ++pointers;
    }
  }

 private:
  int64_t element_bytes_;
  int64_t zeroed_bytes_ = 0;
  std::vector<std::pair<std::optional<Walk>, int64_t>> parts_;  // An empty one has no walk.
};

}  // namespace

std::unique_ptr<const Kernel> prepare(const Concat& concat) {
  return std::make_unique<ConcatKernel>(concat);
}

}  // namespace anf::kernels::cpu
