#include "lower/loop/loop.h"

#include <algorithm>

#include "kernels/cpu/routines.h"
#include "kernels/ir/llvm.h"
#include "lower/loop/lanes.h"
#include "lower/loop/numbers.h"
#include "lower/loop/parameters.h"
#include "lower/loop/sharing.h"
#include "lower/loop/trips.h"
#include "ops/control.h"
#include "opt/passes.h"

namespace anf::vm {
namespace loop {
namespace {

using Parameter = NativeLoop::Parameter;
using Sort = Parameter::Sort;

// The outermost loop, whose operands come and go through the function's words.
class LoopEmitter {
 public:
  LoopEmitter(Graph* body, const Manager& manager, NativeLoop& plan, int vector_bytes)
      : body_(body), manager_(manager), plan_(plan), frame_(plan, vector_bytes) {}

  ir::Function run() {
    describe_parameters(frame_, manager_, body_, c10::kCPU);
    find_sharing(body_, manager_, plan_);
    if (const std::optional<Lanes> lanes = find_lanes(body_, manager_)) add_lanes(*lanes);

    std::vector<Slot> slots;
    for (size_t i = 0; i < plan_.parameters.size(); ++i) slots.push_back(enter(i));
    ir::Builder& builder = frame_.builder;
    const ir::Value fuel = frame_.cell(ir::Scalar::I64);
    copy(ir::Scalar::I64, frame_.address(NativeLoop::kFuel), fuel);
    emit_trips(frame_, manager_, body_, slots, [&] {
      const ir::Value left = ir::load({ir::Scalar::I64}, {fuel}) - builder.integer(1);
      ir::store({fuel}, left);
      return builder.integer(0) < left;
    });
    copy(ir::Scalar::I64, fuel, frame_.address(NativeLoop::kFuel));
    for (size_t i = 0; i < slots.size(); ++i) leave(plan_.parameters[i], slots[i]);
    builder.require(frame_.read(plan_.parameters[0].word, ir::Scalar::Bool), NativeLoop::kFinished);
    return frame_.finish();
  }

 private:
  void add_lanes(const Lanes& lanes) {
    constexpr int64_t kVector = 16;  // Whole vectors need no mask.
    const int64_t unit = divide_exactly(lanes.count, kVector) ? kVector : 1;
    plan_.lanes = {lanes.count, unit, frame_.add_word(), frame_.add_word()};
    for (size_t i = 0; i < plan_.carries; ++i) {
      Parameter& parameter = plan_.parameters[i];
      if (parameter.sort != Sort::Carry) continue;
      parameter.has_lanes = std::ranges::count(parameter.type.tensor()->sizes, lanes.count) > 0;
      parameter.is_sum = lanes.sums.contains(body_->parameters[i]);
    }
  }

  static void copy(ir::Scalar scalar, ir::Value from, ir::Value to) {
    ir::store({to}, ir::load({scalar}, {from}));
  }

  // A number lies in its word, and a tensor where its word points.
  Place place_of(const Parameter& parameter) {
    Place place{parameter.type, parameter.type.tensor()
                                    ? frame_.read(parameter.word, ir::Scalar::Pointer)
                                    : frame_.address(parameter.word)};
    if (parameter.present >= 0) place.present = frame_.address(parameter.present);
    return place;
  }

  // Between a carry's words and its cells, in either direction.
  void move(const Parameter& parameter, const Slot& slot, bool is_entering) {
    const auto pass = [&](ir::Scalar scalar, int word, ir::Value cell) {
      is_entering ? copy(scalar, frame_.address(word), cell)
                  : copy(scalar, cell, frame_.address(word));
    };
    const TensorType* type = parameter.type.tensor();
    if (slot.present) pass(ir::Scalar::Bool, parameter.present, *slot.present);
    if (!type) {
      pass(slot.grown ? ir::Scalar::I64 : scalar_of(parameter.type), parameter.word,
           slot.cell.value());
    } else if (slot.spare) {
      pass(ir::Scalar::Pointer, parameter.word, slot.cell.value());
      pass(ir::Scalar::Pointer, parameter.spare, *slot.spare);
    } else {
      const Array outside = Array::plain(*type, place_of(parameter).data);
      const Array inside = Array::plain(*type, slot.cell.value());
      emit_copy(frame_, is_entering ? outside : inside, is_entering ? inside : outside);
    }
  }

  Slot enter(size_t i) {
    Parameter& parameter = plan_.parameters[i];
    const ir::Value zero = frame_.builder.integer(0);
    if (parameter.sort == Sort::Unused) return {};
    if (parameter.sort == Sort::ReadList) {
      const ir::Value count = frame_.read(parameter.word, ir::Scalar::I64);
      return {Item{.records = Records{&parameter.fields, zero, count}}};
    }
    if (!changes(body_, i)) return {item_at(place_of(parameter))};
    Slot slot = parameter.sort == Sort::GrownList
                    ? Slot{.cell = frame_.cell(ir::Scalar::I64),
                           .grown = &parameter.fields,
                           .grows_on_every_trip = !parameter.most_added,
                           .first = zero}
                    : Slot::for_carry(frame_, parameter.type);
    if (slot.spare) parameter.spare = frame_.add_word();
    move(parameter, slot, true);
    return slot;
  }

  void leave(Parameter& parameter, const Slot& slot) {
    if (slot.cell) move(parameter, slot, false);
    if (!slot.uses_spare) parameter.spare = -1;
  }

  Graph* body_;
  const Manager& manager_;
  NativeLoop& plan_;
  Frame frame_;
};

}  // namespace
}  // namespace loop

CompiledLoop compile_loop(Graph* body, const Manager& manager, Layouts& layouts) {
  Host* host = body->module->host().get();
  const int vector_bytes = host ? host->vector_bytes() : 0;
  if (vector_bytes == 0) return {nullptr, "this machine"};
  const auto plan = std::make_shared<NativeLoop>();
  try {
    const kernels::ir::Function function =
        loop::LoopEmitter(body, manager, *plan, vector_bytes).run();
    if (is_verifying) verify(function);
    plan->text = print(function);
    plan->code = host->compile(to_llvm(std::array{&function}, kernels::cpu::routines().library));
  } catch (const loop::NoCode& refusal) {
    return {nullptr, refusal.what()};
  }
  constexpr int64_t kSeveralTrips = 8;
  int64_t largest = 1;
  for (const Size& extent : plan->extents) largest = std::max(largest, extent.hint());
  for (NativeLoop::Parameter& parameter : plan->parameters) {
    if (!parameter.type.tensor()) continue;
    parameter.layout = layouts.of(parameter.type);
    plan->is_slow_to_start |= parameter.sort == NativeLoop::Parameter::Sort::Carry &&
                              !plan->lanes &&
                              parameter.type.tensor()->numel().hint() > kSeveralTrips * largest;
  }
  return plan->code ? CompiledLoop{plan} : CompiledLoop{nullptr, "this machine"};
}

}  // namespace anf::vm
