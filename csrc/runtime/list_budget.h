// Stops a run whose lists have taken too much memory, so that a thriftier plan can take its place.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <utility>

namespace anf::vm {

struct OverBudget : std::runtime_error {
  OverBudget() : std::runtime_error("a run's lists took more memory than it was given") {}
};

// While one lasts, it is charged for all that this thread adds to lists. Nothing is given back.
class ListBudget {
 public:
  static constexpr int64_t kUnlimited = INT64_MAX;

  explicit ListBudget(int64_t bytes)
      : is_limited_(bytes != kUnlimited), left_(bytes), outer_(std::exchange(current_, this)) {}
  ListBudget(const ListBudget&) = delete;
  ListBudget& operator=(const ListBudget&) = delete;
  ~ListBudget() { current_ = outer_; }

  bool is_limited() const { return is_limited_; }

  void charge(int64_t bytes) {
    if (!is_limited_) return;
    left_ -= bytes;
    if (left_ < 0) throw OverBudget();
  }

  static void charge_current(int64_t bytes) {
    if (current_) current_->charge(bytes);
  }

 private:
  static inline thread_local ListBudget* current_ = nullptr;

  bool is_limited_;
  int64_t left_;
  ListBudget* outer_;
};

}  // namespace anf::vm
