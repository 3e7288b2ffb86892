#include "lower/loop/inner.h"

#include "lower/loop/trips.h"
#include "ops/control.h"

namespace anf::vm::loop {
namespace {

// The field of the outer list that this result is saved in.
const Field& field_for(const Values& values, const Manager& manager, const Node* call,
                       size_t index) {
  for (const Use& use : manager.uses(call)) {
    const bool takes_it = use.user && use.user->calls(Op::GetItem) &&
                          use.user->operand(1)->type.integer() == static_cast<int64_t>(index);
    const Place* home = takes_it ? values.home_of(use.user) : nullptr;
    if (home && home->list && passed_by(call)[index]->type.is(Kind::Zero)) return *home->list;
  }
  throw NoCode("this list of an inner loop");
}

Slot start_carry(Values& values, const Node* argument, const Type& type) {
  Frame& frame = values.frame();
  Slot slot = Slot::for_carry(frame, type);
  if (const TensorType* tensor = type.tensor()) {
    const Size bytes = tensor->numel() * item_bytes(tensor->dtype);
    if (slot.spare) {
      ir::store({slot.cell.value()}, frame.scratch(bytes));
      ir::store({*slot.spare}, frame.scratch(bytes));
    }
    if (argument->type.is(Kind::Zero)) {
      emit_copy(frame, Array::filled(tensor->dtype, {}, 0),
                Array::plain(*tensor, slot.place().data));
    }
  }
  values.deliver(argument, slot.place());
  return slot;
}

}  // namespace

void emit_inner_loop(Values& values, const Manager& manager, const Node* call) {
  Frame& frame = values.frame();
  ir::Builder& builder = frame.builder;
  Graph* body = bodies_of(call)[0];
  std::vector<Slot> slots;
  std::vector<const Field*> lists;
  for (size_t i = 0; const Node* argument : passed_by(call)) {
    const Type& type = body->parameters[i]->type;
    if (!changes(body, i) || type.is(Kind::Token) || type.is(Kind::Zero)) {
      Item& given = slots.emplace_back(Slot{values.item(argument)}).given;
      if (type.tensor() && !given.array) throw NoCode("an absent argument");
      disown(given);
    } else if (type.is(Kind::List)) {
      const Field& field = *lists.emplace_back(&field_for(values, manager, call, i));
      slots.push_back({.cell = frame.address(field.records),
                       .grown = &field.inner,
                       .first = frame.read(field.records, ir::Scalar::I64)});
    } else {
      slots.push_back(start_carry(values, argument, carried_type(body, i)));
    }
    ++i;
  }

  emit_trips(frame, manager, body, slots, [&] {
    const auto read = [&](int word) { return frame.read(word, ir::Scalar::I64); };
    const ir::Value left = read(NativeLoop::kPatience) - builder.integer(1);
    ir::store({frame.address(NativeLoop::kPatience)}, left);
    ir::Value must_pause = left < builder.integer(0);
    for (const Field* list : lists)
      must_pause = must_pause | equal(read(list->records), read(list->capacity));
    builder.when(must_pause, [&] { frame.pause(); });
    return builder.boolean(true);
  });

  Item results;
  for (const Slot& slot : std::span(slots).first(results_of(body).size())) {
    Item& result = results.elements.emplace_back(slot.given);
    if (slot.grown) {
      const ir::Value end = ir::load({ir::Scalar::I64}, {slot.cell.value()});
      result.records = {slot.grown, slot.first, end - slot.first};
    } else if (slot.cell) {
      result = item_at(slot.place());
    } else {
      result = values.item(passed_by(call)[results.elements.size() - 1]);
    }
  }
  values.define(call, std::move(results));
}

}  // namespace anf::vm::loop
