// A bounded cache that threads share.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "ir/value.h"

namespace anf {

// Whatever a cached thing depends on, as numbers.
struct Key {
  c10::SmallVector<int64_t, 384> words;

  void add(int64_t word) { words.push_back(word); }
  void add(c10::IntArrayRef more) { words.append(more.begin(), more.end()); }

  bool operator==(const Key& other) const { return words == other.words; }
  size_t hash() const {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)});
  }
};

// Drops the entry that was used longest ago. Entries are made and freed outside its lock, since
// either may take the GIL.
template <typename T>
class Cache {
 public:
  explicit Cache(size_t capacity) : capacity_(capacity) {}

  std::shared_ptr<T> find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    found->second.last_use = ++clock_;
    return found->second.value;
  }

  // The one that was used last, or null.
  std::shared_ptr<T> latest() {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::max_element(entries_, {}, last_use);
    return found == entries_.end() ? nullptr : found->second.value;
  }

  std::shared_ptr<T> put(const Key& key, std::shared_ptr<T> value) {
    std::shared_ptr<T> dropped;
    const std::scoped_lock lock(mutex_);
    if (entries_.size() >= capacity_ && !entries_.contains(key)) {
      const auto oldest = std::ranges::min_element(entries_, {}, last_use);
      dropped = std::move(oldest->second.value);
      entries_.erase(oldest);
    } else {
      dropped = std::move(entries_[key].value);
    }
    entries_[key] = {value, ++clock_};
    return value;
  }

 private:
  struct Entry {
    std::shared_ptr<T> value;
    uint64_t last_use = 0;
  };

  static uint64_t last_use(const std::pair<const Key, Entry>& entry) {
    return entry.second.last_use;
  }

  size_t capacity_;
  std::mutex mutex_;
  uint64_t clock_ = 0;
  std::unordered_map<Key, Entry, Hash> entries_;
};

}  // namespace anf
