#include "lower/loop/trips.h"

#include <algorithm>

#include "lower/locations.h"
#include "lower/loop/body.h"
#include "lower/loop/lists.h"
#include "lower/loop/numbers.h"
#include "lower/loop/tensors.h"
#include "ops/control.h"

namespace anf::vm::loop {
namespace {

ir::Value address_in(ir::Value cell) { return ir::load({ir::Scalar::Pointer}, {cell}); }

class TripEmitter {
 public:
  TripEmitter(Frame& frame, const Manager& manager, Graph* body, std::vector<Slot>& slots)
      : body_(body),
        manager_(manager),
        results_(results_of(body)),
        slots_(slots),
        frame_(frame),
        values_(frame, manager, body),
        current_(slots.size()),
        next_(slots.size()) {}

  void run() {
    for (size_t i = 0; i < slots_.size(); ++i) start(i);
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (slots_[i].grown && slots_[i].grows_on_every_trip) place_record(i);
    }
    emit_calls(values_, manager_, [&](const Node* call) { return emit_call_on_record(call); });
    copy_out_of_spares();
    end_trip();
  }

 private:
  struct List {
    size_t parameter;
    Records records;            // At the start of the trip.
    std::vector<Place> places;  // Of the record that the trip adds.
    int64_t added = 0;          // The entries of that record that this value of the list has.
  };

  bool is_tensor(size_t i) const { return slots_[i].cell && slots_[i].type.tensor(); }

  void start(size_t i) {
    const Slot& slot = slots_[i];
    const Node* node = body_->parameters[i];
    if (slot.grown) {
      const ir::Value end = ir::load({ir::Scalar::I64}, {slot.cell.value()});
      const Records records{slot.grown, slot.first, end - slot.first, true};
      if (!slot.grows_on_every_trip) return values_.define(node, Item{.records = records});
      lists_[node] = {i, records};
    }
    if (slot.grown || !slot.cell) return values_.define(node, slot.given);
    current_[i] = next_[i] = slot.place();
    if (const TensorType* type = slot.type.tensor()) {
      next_[i].data = slot.spare ? address_in(*slot.spare)
                                 : frame_.scratch(type->numel() * item_bytes(type->dtype));
      current_[i].buffer = values_.add_buffer(current_[i], false);
      next_[i].buffer = values_.add_buffer(next_[i], true);
      // What is updated in place to give the result had better be computed where the result goes.
      const Node* source = results_[i];
      while (updated_operand(source) && !values_.home_of(source)) source = updated_operand(source);
      if (source == results_[i] || is_only_updated(source)) values_.prefer(source, next_[i]);
    }
    values_.define(node, item_at(current_[i]));
  }

  void place_record(size_t i) {
    List& list = lists_.at(body_->parameters[i]);
    const ir::Value record = list.records.first + list.records.count;
    for (const Node* append : appends_between(body_->parameters[i], results_[i])) {
      for (const Node* entry : append->operands().subspan(2)) {
        const Field& field = (*slots_[i].grown)[list.places.size()];
        const Place& place = list.places.emplace_back(place_in_list(frame_, field, record));
        if (!is_written_by_every_block(entry)) values_.prefer(entry, place);
      }
    }
  }

  // Threads may store the same value in one place, but must not work it out there.
  bool is_written_by_every_block(const Node* entry) const {
    const TensorType* type = entry->type.tensor();
    const std::optional<NativeLoop::Lanes>& lanes = frame_.plan.lanes;
    return lanes && type && std::ranges::count(type->sizes, lanes->count) == 0;
  }

  // Whether nothing needs the node to stay as it is until the trip ends.
  bool is_only_updated(const Node* node) const {
    return std::ranges::none_of(manager_.uses(node), [&](const Use& use) {
      return !use.user || use.user == body_->output || use.user->calls(Op::ListAdd);
    });
  }

  // On a list that gains one record on each trip, whose entries are computed straight into it.
  bool emit_call_on_record(const Node* call) {
    if (call->operands().empty() || !lists_.contains(call->operand(0))) return false;
    List list = lists_.at(call->operand(0));
    ir::Builder& builder = frame_.builder;
    const ir::Value width = builder.integer(std::ssize(*list.records.fields));
    if (call->calls(Op::ListSize)) {
      values_.define(call,
                     Item{.number = list.records.count * width + builder.integer(list.added)});
      return true;
    }
    if (!is_appended(call, list)) throw NoCode("this use of a list");
    for (const Node* entry : call->operands().subspan(2)) {
      const Place& place = list.places[list.added++];
      is_written_by_every_block(entry) ? values_.deliver(entry, place)
                                       : values_.deliver_by_end(entry, place);
    }
    values_.define(call, Item());
    lists_[call] = std::move(list);
    return true;
  }

  bool is_appended(const Node* call, const List& list) const {
    const auto appends =
        appends_between(body_->parameters[list.parameter], results_[list.parameter]);
    return std::ranges::count(appends, call) > 0;
  }

  // The carry whose memory a result already fills, in the layout that it must have.
  std::optional<size_t> holder_of(size_t i) {
    const std::optional<Array> result = values_.item(results_[i]).array;
    for (size_t j = 0; result && result->is_plain() && j < results_.size(); ++j) {
      const TensorType* type = current_[j].type.tensor();
      if (slots_[j].spare && result->data().id == current_[j].data.id &&
          *type == *next_[i].type.tensor() && result->type().same_layout(*type)) {
        return j;
      }
    }
    return std::nullopt;
  }

  // A result that is a view of another carry's spare would be overwritten before it is delivered.
  void copy_out_of_spares() {
    for (size_t i = 0; i < results_.size(); ++i) {
      if (!is_tensor(i)) continue;
      const std::optional<Array> result = values_.item(results_[i]).array;
      for (size_t j = 0; result && j < results_.size(); ++j) {
        if (results_[j] == results_[i] || !is_tensor(j) ||
            std::ranges::count(result->pieces, next_[j].buffer, &Array::Piece::buffer) == 0) {
          continue;
        }
        values_.define(results_[i], values_.copy_of(*result));
        break;
      }
    }
  }

  // No element of a large carry is copied just to hand it on: such carries trade their memory.
  void end_trip() {
    std::vector<size_t> with_spares;
    std::vector<bool> is_taken(results_.size());
    for (size_t i = 0; i < results_.size(); ++i) {
      Slot& slot = slots_[i];
      if (!slot.cell) continue;
      if (slot.grown) {
        const ir::Value count =
            slot.grows_on_every_trip
                ? lists_.at(results_[i]).records.count + frame_.builder.integer(1)
                : values_.item(results_[i]).records.value().count;
        ir::store({*slot.cell}, slot.first + count);
        continue;
      }
      const std::optional<size_t> holder = slot.spare ? holder_of(i) : std::nullopt;
      if (holder && !is_taken[*holder] && !values_.is_used(next_[i].buffer)) {
        is_taken[*holder] = true;
        next_[i].data = current_[*holder].data;
        slot.uses_spare = false;
      } else if (slot.spare) {
        with_spares.push_back(i);
      }
      values_.deliver(results_[i], next_[i]);
      if (slot.spare) ir::store({*slot.cell}, next_[i].data);
    }
    for (size_t i = 0; i < results_.size(); ++i) {
      if (!is_tensor(i) || slots_[i].spare) continue;
      const TensorType& type = *slots_[i].type.tensor();
      emit_copy(frame_, Array::plain(type, next_[i].data), Array::plain(type, current_[i].data));
    }
    // Each type has as many carries whose memory is left over as it has spares that were filled.
    for (const size_t i : with_spares) {
      size_t j = 0;
      while (!slots_[j].spare || is_taken[j] ||
             *current_[j].type.tensor() != *next_[i].type.tensor()) {
        ++j;
      }
      is_taken[j] = true;
      ir::store({slots_[i].spare.value()}, current_[j].data);
    }
  }

  Graph* body_;
  const Manager& manager_;
  Nodes results_;
  std::vector<Slot>& slots_;
  Frame& frame_;
  Values values_;
  std::vector<Place> current_, next_;  // For each parameter.
  std::unordered_map<const Node*, List> lists_;
};

}  // namespace

bool changes(Graph* body, size_t parameter) {
  const Nodes results = results_of(body);
  if (parameter >= results.size()) return false;
  const ListHistory last = results[parameter]->type.is(Kind::List)
                               ? history_of_list(results[parameter])
                               : ListHistory{results[parameter]};
  return last.origin != body->parameters[parameter] || !last.appends.empty();
}

Type carried_type(Graph* body, size_t carry) {
  const Type& type = body->parameters[carry]->type;
  if (!type.tensor()) return kind_of_number(type);
  if (!is_addressable(type)) throw NoCode("a value of type " + type.str());
  // The last value has the strides that the VM's own kernels would have given it.
  const TensorType* last = results_of(body)[carry]->type.tensor();
  const TensorType& first = *type.tensor();
  const Type dense = last && last->sizes == first.sizes && last->is_dense()
                         ? *last
                         : TensorType::dense(first.dtype, first.device, first.sizes);
  return type.maybe_zero() ? dense.or_zero() : dense;
}

Slot Slot::for_carry(Frame& frame, const Type& type) {
  Slot slot{.type = type};
  const TensorType* tensor = type.tensor();
  const Size bytes =
      tensor ? tensor->numel() * item_bytes(tensor->dtype) : Size(bytes_of(scalar_of(type)));
  if (frame.is_small(bytes)) {
    slot.cell = frame.scratch(bytes);
  } else {
    slot.cell = frame.cell(ir::Scalar::Pointer);
    slot.spare = frame.cell(ir::Scalar::Pointer);
  }
  if (tensor && type.maybe_zero()) slot.present = frame.cell(ir::Scalar::Bool);
  return slot;
}

Place Slot::place() const {
  return {type, spare ? address_in(cell.value()) : cell.value(), present};
}

void emit_trips(Frame& frame, const Manager& manager, Graph* body, std::vector<Slot>& slots,
                const std::function<ir::Value()>& before_trip) {
  const auto go = [&] {
    const Item test = slots[0].cell ? item_at(slots[0].place()) : slots[0].given;
    if (!test.number || test.number->type().scalar != ir::Scalar::Bool)
      throw NoCode("a test that is no bool");
    return *test.number;
  };
  frame.builder.repeat_while(go(), {}, [&](const ir::Values&) {
    const ir::Value may_go_on = before_trip();
    TripEmitter(frame, manager, body, slots).run();
    return ir::Values{go() & may_go_on};
  });
}

}  // namespace anf::vm::loop
