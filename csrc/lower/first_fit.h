// Places values in planned memory. Recently freed memory is at the front, and still in cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

namespace anf::vm {

class FirstFit {
 public:
  // The offset, which is a whole number of cache lines.
  int64_t allocate(int64_t bytes) {
    constexpr int64_t kLine = 64;
    bytes = (bytes + kLine - 1) / kLine * kLine;
    int64_t start = 0;
    for (auto [offset, size] : used_) {
      if (offset - start >= bytes) break;
      start = offset + size;
    }
    used_[start] = bytes;
    peak = std::max(peak, start + bytes);
    return start;
  }
  void free(int64_t offset) { used_.erase(offset); }

  int64_t peak = 0;

 private:
  std::map<int64_t, int64_t> used_;
};

}  // namespace anf::vm
