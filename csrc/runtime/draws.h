// Keeps a run's draws, so that a replay can repeat them without touching the default generator,
// which other threads share. Nor does a replay repeat an operator that has only an effect.
//
// Where an operator can draw from a generator of ours, only that generator's state is kept, once
// for a whole series of draws. For the rest, the result is.
#pragma once

#include <ATen/core/Generator.h>

#include "runtime/aten_call.h"
#include "runtime/register.h"

namespace anf::vm {

// The form of a random operator that takes a generator.
class SeededCall {
 public:
  // Null unless there is one, and it takes as many numbers whatever its operands' values are. A
  // replay's operands may differ by rounding.
  static std::unique_ptr<const SeededCall> of(const Primitive& primitive,
                                              std::vector<const Value*> constants);

  SeededCall(AtenCall call, size_t position, bool is_extra)
      : call_(std::move(call)), position_(position), is_extra_(is_extra) {}

  // The arguments are those of the original operator.
  Register operator()(std::vector<IValue> arguments, const at::Generator& generator) const;

 private:
  AtenCall call_;
  size_t position_;  // Of the generator.
  bool is_extra_;    // The original has no such argument.
};

// The draws of a run that may leave early, for another program that then takes its place. A run
// repeats those that are there already, and adds the rest.
struct DrawLog {
  Register list;
};

// Keeping and repeating nest. A draw comes from the innermost replay, and is kept by whatever has
// been opened since.
class Draws {
 public:
  explicit Draws(DrawLog* log = nullptr);
  ~Draws();

  // Turning it off returns the list that has been kept.
  Register keep(bool is_on);

  // None ends a replay.
  void repeat(const Register& list);

  bool is_idle() const { return depth_ == 0; }

  // `draw` runs the operator as it is. `seeded` may be null.
  Register next(c10::function_ref<Register()> draw, const SeededCall* seeded,
                const std::vector<IValue>& arguments);

 private:
  struct Scope;

  Register replay(Scope& scope, const SeededCall* seeded, const std::vector<IValue>& arguments);
  std::optional<Register> draw_privately(const SeededCall& seeded,
                                         const std::vector<IValue>& arguments);
  std::span<Scope> keepers();

  std::vector<Scope> scopes_;
  size_t depth_ = 0;
  at::Generator own_;
};

}  // namespace anf::vm
