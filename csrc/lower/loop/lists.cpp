#include "lower/loop/lists.h"

#include <algorithm>

#include "kernels/ir/elementary.h"

namespace anf::vm::loop {
namespace {

// Past its end a list reads as zeros, which only gradients can be. The first record is always
// there to point to.
Item read_record(Frame& frame, const Records& list, ir::Value position) {
  const Fields& fields = *list.fields;
  ir::Builder& builder = frame.builder;
  const ir::Value width = builder.integer(std::ssize(fields));
  const ir::Value zero = builder.integer(0);
  ir::Value record = position / width;
  const ir::Value is_inside = record < list.count;
  const bool may_vanish =
      std::ranges::all_of(fields, [](const Field& x) { return x.type.maybe_zero(); });
  builder.require((zero <= position) & equal(record * width, position) &
                      (is_inside | builder.boolean(may_vanish)),
                  ir::kGivesUp);
  record = list.first + record;
  if (may_vanish) record = select(is_inside, record, zero);
  Item entries;
  for (const Field& field : fields) {
    Item& entry = entries.elements.emplace_back(item_at(place_in_list(frame, field, record)));
    if (entry.array && may_vanish) entry.array->present = both(entry.array->present, is_inside);
  }
  return entries;
}

// Two lists that grew from one would write to the same records.
bool has_one_successor(const Manager& manager, const Node* list) {
  const auto takes_it = [](const Use& use) { return !use.user || !use.user->calls(Op::ListSize); };
  return std::ranges::count_if(manager.uses(list), takes_it) == 1;
}

}  // namespace

Place place_in_list(Frame& frame, const Field& field, ir::Value record) {
  const auto pointer = [&](int word) { return frame.read(word, ir::Scalar::Pointer); };
  Place place{field.type};
  if (field.type.is(Kind::Zero)) return place;
  const TensorType* type = field.type.tensor();
  const Size bytes =
      type ? type->numel() * item_bytes(type->dtype) : Size(field.inner.empty() ? 8 : 16);
  place.data = ir::offset(pointer(field.data), record * frame.value_of(bytes));
  if (!field.inner.empty()) place.list = &field;
  if (field.present >= 0) place.present = ir::offset(pointer(field.present), record);
  for (const Fields& fields : field.cases) {
    std::vector<Place>& places = place.cases.emplace_back();
    for (const Field& inner : fields) places.push_back(place_in_list(frame, inner, record));
  }
  return place;
}

bool emit_list_call(Values& values, const Manager& manager, const Node* call) {
  if (!call->calls(Op::ListSize) && !call->calls(Op::ListGet) && !call->calls(Op::ListAdd))
    return false;
  std::optional<Records> list = values.item(call->operand(0)).records;
  if (!list) return false;
  Frame& frame = values.frame();
  if (call->calls(Op::ListSize)) {
    const ir::Value width = frame.builder.integer(std::ssize(*list->fields));
    values.define(call, Item{.number = list->count * width});
  } else if (call->calls(Op::ListGet) && !list->grows && can_read(manager, call, *list->fields)) {
    Item entries;
    while (entries.elements.size() < call->type.elements().size()) {
      const ir::Value position =
          values.number(call->operand(1)) + frame.builder.integer(std::ssize(entries.elements));
      std::ranges::move(read_record(frame, *list, position).elements,
                        std::back_inserter(entries.elements));
    }
    values.define(call, std::move(entries));
  } else if (is_append(call) && list->grows && has_one_successor(manager, call->operand(0))) {
    for (const Node* entry : call->operands().subspan(2)) {
      values.deliver(entry, place_in_list(frame, list->fields->front(), list->first + list->count));
      list->count = list->count + frame.builder.integer(1);
    }
    values.define(call, Item{.records = list});
  } else {
    throw NoCode("this use of a list");
  }
  return true;
}

}  // namespace anf::vm::loop
