#include "lower/loop/device/trip.h"

#include <algorithm>

#include "kernels/ir/elementary.h"
#include "lower/loop/fields.h"
#include "lower/loop/numbers.h"
#include "ops/infer.h"
#include "ops/shapes.h"
#include "ops/updates.h"

namespace anf::vm::loop::device {
namespace {

class TripEmitter {
 public:
  using Sort = NativeLoop::Parameter::Sort;

  TripEmitter(Frame& frame, Graph* body, const Thread* thread, ir::Value writes)
      : frame_(frame), builder_(frame.builder), body_(body), thread_(thread), writes_(writes) {}

  std::vector<Held> run(const Manager& manager, const std::vector<Held>& parameters) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      held_[body_->parameters[i]] = parameters[i];
      const NativeLoop::Parameter& parameter = frame_.plan.parameters[i];
      if (parameter.type.is(Kind::List)) lists_[body_->parameters[i]] = {i, *parameters[i].number};
    }
    for (const Node* call : manager.calls(body_)) {
      if (call == body_->output) continue;
      if (call->calls(Op::ListGet)) check_read(manager, call);
      held_[call] = emit(call);
      frame_.count_work(1);
    }
    std::vector<Held> results;
    for (const Node* result : results_of(body_)) results.push_back(held_of(result));
    return results;
  }

 private:
  struct List {
    size_t parameter;
    ir::Value records;  // At the start of the trip.
    int64_t added = 0;  // The entries of the next record that this value of the list has.
  };

  Held held_of(const Node* node) const {
    if (node->type.is(Kind::Zero)) return {.present = builder_.boolean(false)};
    if (!node->is_constant()) return held_.at(node);
    if (node->value.object()) throw NoCode("a constant tensor");
    if (!node->type.is_number()) return {};
    const ir::Scalar scalar = scalar_of(node->type);
    if (scalar == ir::Scalar::I64) return {frame_.value_of(node->type.size())};
    return {builder_.constant({scalar}, node->value.number().value())};
  }

  ir::Value number(const Node* node) const {
    const std::optional<ir::Value> found = held_of(node).number;
    if (!found || !node->type.is_number()) throw NoCode("a value of type " + node->type.str());
    return *found;
  }

  ir::Value or_true(const Presence& present) const {
    return present ? *present : builder_.boolean(true);
  }

  Held emit(const Node* call) {
    if (!call->primitive() || is_control(call)) throw NoCode("a branch or a loop, on a device");
    if (!call->operands().empty() && lists_.contains(call->operand(0))) return emit_on_list(call);
    switch (call->primitive()->op) {
      case Op::Tuple: {
        Held tuple;
        for (const Node* part : call->operands()) tuple.parts.push_back(held_of(part));
        return tuple;
      }
      case Op::GetItem:
        return part_of(call);
      case Op::After:
        return held_of(call->operand(0));
      case Op::Present:
        return {or_true(part_of(call).present)};
      case Op::Number: {
        ir::Values operands;
        for (const Node* operand : call->operands()) operands.push_back(number(operand));
        return {emit_number(call->primitive()->name, operands, scalar_of(call->type))};
      }
      case Op::Exit:
        builder_.require(convert(number(call->operand(0)), ir::Scalar::Bool), ir::kGivesUp);
        return {};
      default:
        return emit_on_tensors(call);
    }
  }

  Held part_of(const Node* call) const {
    const Held tuple = held_of(call->operand(0));
    const auto index = wrap_dim(call->operand(1)->type, std::ssize(tuple.parts));
    if (!index || tuple.parts.empty()) throw NoCode("an item that only a run can tell");
    return tuple.parts[*index];
  }

  Held emit_on_tensors(const Node* call) {
    if (call->primitive()->is_random) throw NoCode("a random draw");
    if (call->calls("_local_scalar_dense")) throw NoCode("a number that a device holds");
    Held result;
    if (call->calls("select.int")) {
      const TensorType& whole = tensor_type(call->operand(0));
      const auto dim = wrap_dim(call->operand(1)->type, whole.rank());
      if (!dim || whole.rank() == 0) throw NoCode("a dimension that only a run can tell");
      const ir::Value index = checked(number(call->operand(2)), whole.sizes[*dim]);
      if (thread_) result = thread_->select(call, held_of(call->operand(0)), *dim, index);
    } else if (thread_) {
      result = thread_->compute(call, [&](const Node* node) { return held_of(node); });
    }
    if (call->type.is(Kind::Tuple)) result.parts.resize(call->type.elements().size());
    result.present = presence_of(call);
    for (Held& part : result.parts) part.present = result.present;
    return result;
  }

  ir::Value checked(ir::Value index, const Size& size) {
    const ir::Value count = frame_.value_of(size);
    const ir::Value zero = builder_.integer(0);
    index = convert(index, ir::Scalar::I64);
    index = select(index < zero, index + count, index);
    builder_.require((zero <= index) & (index < count), ir::kGivesUp);
    return index;
  }

  // An absent operand makes the result absent, unless it is a term of a sum of gradients.
  Presence presence_of(const Node* call) const {
    const auto of = [&](size_t i) { return held_of(call->operand(i)).present; };
    if (call->calls(Op::Accumulate) || call->calls(Op::Materialize)) return either(of(0), of(1));
    if (call->calls(Op::AddAt)) return either(of(0), of(position_of_how(Op::AddAt) + 1));
    Presence present;
    for (const Node* operand : arguments_of(call)) {
      const Held held = held_of(operand);
      present = both(present, held.present);
      for (const Held& part : held.parts) present = both(present, part.present);
    }
    return present;
  }

  // It must take one whole record.
  void check_read(const Manager& manager, const Node* call) const {
    const auto list = lists_.find(call->operand(0));
    if (list == lists_.end()) throw NoCode("this use of a list");
    const Fields& fields = frame_.plan.parameters[list->second.parameter].fields;
    if (!can_read(manager, call, fields) || call->type.elements().size() != fields.size())
      throw NoCode("this use of a list");
  }

  Held emit_on_list(const Node* call) {
    List list = lists_.at(call->operand(0));
    const NativeLoop::Parameter& parameter = frame_.plan.parameters[list.parameter];
    if (call->calls(Op::ListSize)) {
      return {list.records * builder_.integer(std::ssize(parameter.fields)) +
              builder_.integer(list.added)};
    }
    if (call->calls(Op::ListGet) && parameter.sort == Sort::ReadList)
      return read_record(parameter.fields, list.records, number(call->operand(1)));
    if (parameter.sort != Sort::GrownList ||
        std::ranges::count(
            appends_between(body_->parameters[list.parameter], results_of(body_)[list.parameter]),
            call) == 0) {
      throw NoCode("this use of a list");
    }
    for (const Node* entry : call->operands().subspan(2))
      write_entry(parameter.fields[list.added++], list.records, held_of(entry));
    lists_[call] = list;
    return {list.records + builder_.integer(1)};
  }

  ir::Value row_of(int word, ir::Value record, const Size& bytes) const {
    return ir::offset(frame_.read(word, ir::Scalar::Pointer), record * frame_.value_of(bytes));
  }

  ir::Value row_of(const Field& field, ir::Value record) const {
    if (field.type.is(Kind::List)) throw NoCode("a list in a list");
    const TensorType* type = field.type.tensor();
    return row_of(field.data, record, type ? type->numel() * item_bytes(type->dtype) : Size(8));
  }

  void write_entry(const Field& field, ir::Value record, const Held& entry) {
    if (field.type.is(Kind::Zero)) return;
    const ir::Value row = row_of(field, record);
    const TensorType* type = field.type.tensor();
    if (!type || field.present >= 0) {
      builder_.when(writes_, [&] {
        if (!type) ir::store({row}, entry.number.value());
        if (type) ir::store({row_of(field.present, record, 1)}, or_true(entry.present));
      });
    }
    if (type && thread_) thread_->store({row, *type}, thread_->elements_of(entry, *type));
  }

  // Past its end a list reads as zeros, which only gradients can be.
  Held read_record(const std::vector<Field>& fields, ir::Value records, ir::Value position) {
    const ir::Value width = builder_.integer(std::ssize(fields));
    const ir::Value record = position / width;
    const ir::Value is_inside = record < records;
    const bool may_vanish = std::ranges::all_of(
        fields, [](const Field& x) { return x.present >= 0 || x.type.is(Kind::Zero); });
    builder_.require((builder_.integer(0) <= position) & equal(record * width, position) &
                         (is_inside | builder_.boolean(may_vanish)),
                     ir::kGivesUp);
    Held entries;
    for (const Field& field : fields) {
      Held& entry = entries.parts.emplace_back();
      if (field.type.is(Kind::Zero)) continue;
      const ir::Value row = row_of(field, record);
      const TensorType* type = field.type.tensor();
      if (!type) entry.number = ir::load({scalar_of(field.type)}, {row});
      if (type && thread_) entry.memory = {row, *type};
      if (field.present < 0) continue;
      // A null pointer says that every entry is there.
      const ir::Value has_flags =
          convert(frame_.read(field.present, ir::Scalar::I64), ir::Scalar::Bool);
      entry.present =
          ir::load({ir::Scalar::Bool},
                   {row_of(field.present, record, 1), {}, is_inside & has_flags}, is_inside);
    }
    return entries;
  }

  Frame& frame_;
  ir::Builder& builder_;
  Graph* body_;
  const Thread* thread_;
  ir::Value writes_;
  std::unordered_map<const Node*, Held> held_;
  std::unordered_map<const Node*, List> lists_;
};

}  // namespace

std::vector<Held> emit_trip(Frame& frame, Graph* body, const Manager& manager, const Thread* thread,
                            ir::Value writes, const std::vector<Held>& parameters) {
  return TripEmitter(frame, body, thread, writes).run(manager, parameters);
}

}  // namespace anf::vm::loop::device
