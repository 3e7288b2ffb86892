// The results of a run's random operators. A replay takes them from here, and so never touches a
// generator, which other threads share. Nor does it repeat an operator that has only an effect.
#pragma once

#include "runtime/register.h"

namespace anf::vm {

// The draws of a run that may leave early, for another program that then takes its place.
struct DrawLog {
  std::vector<Register> results;
  size_t position = 0;  // Set it to 0, and the next run is given these before it draws any more.
};

class Draws {
 public:
  explicit Draws(DrawLog* log = nullptr) : log_(log) {}

  // Returns the list that has been kept so far.
  Register keep(bool is_on) {
    return std::exchange(kept_, is_on ? Register(c10::make_intrusive<Holder>()) : Register());
  }

  // None ends a replay.
  void repeat(Register list) {
    repeated_ = std::move(list);
    position_ = 0;
  }

  // A replay may itself be kept, for the next order.
  template <typename Draw>
  Register next(const Draw& draw) {
    const Holder* given = repeated_.holder();
    TORCH_INTERNAL_ASSERT(!given || position_ < given->values.size());
    Register result = given ? given->values[position_++] : logged(draw);
    if (Holder* list = kept_.holder()) list->values.push_back(result);
    return result;
  }

 private:
  template <typename Draw>
  Register logged(const Draw& draw) {
    if (!log_) return draw();
    if (log_->position == log_->results.size()) log_->results.push_back(draw());
    return log_->results[log_->position++];
  }

  DrawLog* log_;
  Register kept_, repeated_;
  size_t position_ = 0;
};

}  // namespace anf::vm
