#include "lower/loop/loop.h"

#include <algorithm>

#include "kernels/cpu/routines.h"
#include "kernels/ir/elementary.h"
#include "kernels/ir/llvm.h"
#include "lower/locations.h"
#include "lower/loop/body.h"
#include "lower/loop/lanes.h"
#include "lower/loop/numbers.h"
#include "lower/loop/sharing.h"
#include "lower/loop/tensors.h"
#include "ops/control.h"
#include "opt/passes.h"

namespace anf::vm {
namespace loop {
namespace {

using Parameter = NativeLoop::Parameter;
using Sort = Parameter::Sort;

bool is_same_field(const Field& a, const Field& b) {
  const auto are_same_case = [](const auto& x, const auto& y) {
    return std::ranges::equal(x, y, is_same_field);
  };
  return a.type == b.type && std::ranges::equal(a.cases, b.cases, are_same_case);
}

class LoopEmitter {
 public:
  LoopEmitter(Graph* body, const Manager& manager, NativeLoop& plan, int vector_bytes)
      : body_(body),
        manager_(manager),
        results_(results_of(body)),
        plan_(plan),
        frame_(plan, vector_bytes),
        values_(frame_, manager, body) {}

  ir::Function run() {
    plan_.carries = results_.size();
    for (size_t i = 0; i < body_->parameters.size(); ++i) plan_.parameters.push_back(describe(i));
    if (!plan_.parameters[0].type.is(Kind::Bool)) throw NoCode("a test that is no bool");
    find_sharing(body_, manager_, plan_);
    if (const std::optional<Lanes> lanes = find_lanes(body_, manager_)) add_lanes(*lanes);
    frame_.builder.repeat(frame_.read(NativeLoop::kFuel, ir::Scalar::I64),
                          [&](ir::Value) { emit_trip(); });
    return std::move(frame_.builder).finish();
  }

 private:
  struct List {
    size_t parameter;
    ir::Value records;          // At the start of the trip.
    std::vector<Place> places;  // Of the record that the trip adds.
    int64_t added = 0;          // The entries of that record that this value of the list has.
  };

  bool changes(size_t i) const {
    return i < results_.size() && results_[i] != body_->parameters[i];
  }

  Parameter describe(size_t i) {
    const Node* node = body_->parameters[i];
    const Type& type = node->type;
    if (type.is(Kind::Token) || type.is(Kind::Zero) ||
        (!changes(i) && i > 0 && manager_.uses(node).empty())) {
      return {};
    }
    Parameter parameter{.type = type, .word = frame_.add_word()};
    if (type.is(Kind::List)) {
      parameter.sort = changes(i) ? Sort::GrownList : Sort::ReadList;
      parameter.fields = changes(i) ? fields_appended(node, results_[i]) : fields_read_from(node);
      for (Field& field : parameter.fields) add_words(field);
      return parameter;
    }
    if (!type.tensor()) {
      parameter.sort = Sort::Number;
      parameter.type = kind_of_number(type);
      return parameter;
    }
    if (!is_addressable(type) || !type.tensor()->device.is_cpu())
      throw NoCode("a value of type " + type.str());
    if (type.maybe_zero()) parameter.present = frame_.add_word();
    parameter.sort = changes(i) ? Sort::Carry : Sort::Invariant;
    if (!changes(i)) return parameter;
    // The last value has the strides that the VM's own kernels would have given it.
    const TensorType* last = results_[i]->type.tensor();
    const TensorType& first = *type.tensor();
    const Type dense = last && last->sizes == first.sizes && last->is_dense()
                           ? *last
                           : TensorType::dense(first.dtype, first.device, first.sizes);
    parameter.type = type.maybe_zero() ? dense.or_zero() : dense;
    parameter.spare = frame_.add_word();
    return parameter;
  }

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

  void add_words(Field& field) {
    if (field.type.is(Kind::Zero)) return;
    field.data = frame_.add_word();
    if (field.type.maybe_zero()) field.present = frame_.add_word();
    for (std::vector<Field>& fields : field.cases) {
      for (Field& inner : fields) add_words(inner);
    }
  }

  // The calls of list_add from a list to its next value, first to last. Each must append.
  static std::vector<const Node*> appends_between(const Node* list, const Node* result) {
    std::vector<const Node*> appends;
    for (; result != list; result = result->operand(0)) {
      const Node* index = result->calls(Op::ListAdd) ? result->operand(1) : nullptr;
      if (!index || !index->calls(Op::ListSize) || index->operand(0) != result->operand(0)) {
        throw NoCode("a list that changes other than by appends");
      }
      appends.insert(appends.begin(), result);
    }
    return appends;
  }

  static std::vector<Field> fields_appended(const Node* list, const Node* result) {
    std::vector<Field> fields;
    for (const Node* append : appends_between(list, result)) {
      for (const Node* entry : append->operands().subspan(2))
        fields.push_back(field_written(entry));
    }
    return fields;
  }

  std::vector<Field> fields_read_from(const Node* list) const {
    std::vector<Field> fields;
    for (const Use& use : manager_.uses(list)) {
      if (!use.user || !use.user->calls(Op::ListGet)) continue;
      std::vector<Field> read = fields_read(manager_, use.user);
      if (!fields.empty() && !std::ranges::equal(fields, read, is_same_field)) {
        throw NoCode("a list that is read in two ways");
      }
      fields = std::move(read);
    }
    if (fields.empty()) throw NoCode("a list that is only passed on");
    return fields;
  }

  ir::Value pointer(int word) { return frame_.read(word, ir::Scalar::Pointer); }

  Place place_in_list(const Field& field, ir::Value record) {
    Place place{field.type};
    if (field.type.is(Kind::Zero)) return place;
    const TensorType* type = field.type.tensor();
    const Size bytes = type ? type->numel() * item_bytes(type->dtype) : Size(8);
    place.data = ir::offset(pointer(field.data), record * frame_.value_of(bytes));
    if (field.present >= 0) place.present = ir::offset(pointer(field.present), record);
    for (const std::vector<Field>& fields : field.cases) {
      std::vector<Place>& places = place.cases.emplace_back();
      for (const Field& inner : fields) places.push_back(place_in_list(inner, record));
    }
    return place;
  }

  // A number lies in its word, and a tensor where its word points.
  Place place_of(const Parameter& parameter, int word) {
    Place place{parameter.type, parameter.type.tensor() ? pointer(word) : frame_.address(word)};
    if (parameter.present >= 0) place.present = frame_.address(parameter.present);
    if (parameter.sort == Sort::Carry) place.buffer = values_.add_buffer();
    return place;
  }

  void start_trip() {
    const size_t count = plan_.parameters.size();
    current_.resize(count);
    next_.resize(count);
    for (size_t i = 0; i < count; ++i) {
      const Parameter& parameter = plan_.parameters[i];
      const Node* node = body_->parameters[i];
      if (parameter.sort == Sort::Unused || parameter.type.is(Kind::List)) {
        values_.define(node, Item());
      } else {
        current_[i] = next_[i] = place_of(parameter, parameter.word);
        values_.define(node, item_at(current_[i]));
      }
      if (parameter.type.is(Kind::List))
        lists_[node] = {i, frame_.read(parameter.word, ir::Scalar::I64)};
      if (parameter.sort != Sort::Carry) continue;
      next_[i] = place_of(parameter, parameter.spare);
      // What is updated in place to give the result had better be computed where the result goes.
      const Node* source = results_[i];
      while (updated_operand(source) && !values_.home_of(source)) source = updated_operand(source);
      if (source == results_[i] || is_only_updated(source)) values_.prefer(source, next_[i]);
    }
    for (size_t i = 0; i < count; ++i) {
      if (plan_.parameters[i].sort != Sort::GrownList) continue;
      List& list = lists_.at(body_->parameters[i]);
      for (const Node* append : appends_between(body_->parameters[i], results_[i])) {
        for (const Node* entry : append->operands().subspan(2)) {
          const Field& field = plan_.parameters[i].fields[list.places.size()];
          const Place& place = list.places.emplace_back(place_in_list(field, list.records));
          if (!is_written_by_every_block(entry)) values_.prefer(entry, place);
        }
      }
    }
  }

  // Threads may store the same value in one place, but must not work it out there.
  bool is_written_by_every_block(const Node* entry) const {
    const TensorType* type = entry->type.tensor();
    return plan_.lanes && type && std::ranges::count(type->sizes, plan_.lanes->count) == 0;
  }

  // Whether nothing needs the node to stay as it is until the trip ends.
  bool is_only_updated(const Node* node) const {
    return std::ranges::none_of(manager_.uses(node), [&](const Use& use) {
      return !use.user || use.user == body_->output || use.user->calls(Op::ListAdd);
    });
  }

  bool emit_list_call(const Node* call) {
    if (call->operands().empty() || !lists_.contains(call->operand(0))) return false;
    List list = lists_.at(call->operand(0));
    const Parameter& parameter = plan_.parameters[list.parameter];
    ir::Builder& builder = frame_.builder;
    const ir::Value width = builder.integer(std::ssize(parameter.fields));
    if (call->calls(Op::ListSize)) {
      values_.define(call, Item{.number = list.records * width + builder.integer(list.added)});
    } else if (call->calls(Op::ListGet) && parameter.sort == Sort::ReadList) {
      values_.define(call, read_record(list, values_.number(call->operand(1))));
    } else if (call->calls(Op::ListAdd) && parameter.sort == Sort::GrownList &&
               is_appended(call, list)) {
      for (const Node* entry : call->operands().subspan(2)) {
        const Place& place = list.places[list.added++];
        is_written_by_every_block(entry) ? values_.deliver(entry, place)
                                         : values_.deliver_by_end(entry, place);
      }
      values_.define(call, Item());
      lists_[call] = std::move(list);
    } else {
      throw NoCode("this use of a list");
    }
    return true;
  }

  bool is_appended(const Node* call, const List& list) const {
    const auto appends =
        appends_between(body_->parameters[list.parameter], results_[list.parameter]);
    return std::ranges::count(appends, call) > 0;
  }

  // Past its end a list reads as zeros, which only gradients can be. The first record is always
  // there to point to.
  Item read_record(const List& list, ir::Value position) {
    const std::vector<Field>& fields = plan_.parameters[list.parameter].fields;
    ir::Builder& builder = frame_.builder;
    const ir::Value width = builder.integer(std::ssize(fields));
    const ir::Value zero = builder.integer(0);
    ir::Value record = position / width;
    const ir::Value is_inside = record < list.records;
    const bool may_vanish =
        std::ranges::all_of(fields, [](const Field& x) { return x.type.maybe_zero(); });
    builder.require((zero <= position) & equal(record * width, position) &
                        (is_inside | builder.boolean(may_vanish)),
                    ir::kGivesUp);
    if (may_vanish) record = select(is_inside, record, zero);
    Item entries;
    for (const Field& field : fields) {
      Item& entry = entries.elements.emplace_back(item_at(place_in_list(field, record)));
      if (entry.array && may_vanish) entry.array->present = both(entry.array->present, is_inside);
    }
    return entries;
  }

  // The carry whose memory a result already fills, in the layout that it must have.
  std::optional<size_t> holder_of(size_t i) {
    const std::optional<Array> result = values_.item(results_[i]).array;
    for (size_t j = 0; result && result->is_plain() && j < results_.size(); ++j) {
      const TensorType* type = current_[j].type.tensor();
      if (plan_.parameters[j].sort == Sort::Carry && result->data().id == current_[j].data.id &&
          *type == *next_[i].type.tensor() && result->type().same_layout(*type)) {
        return j;
      }
    }
    return std::nullopt;
  }

  // A result that is a view of another carry's spare would be overwritten before it is delivered.
  void copy_out_of_spares() {
    for (size_t i = 0; i < results_.size(); ++i) {
      if (plan_.parameters[i].sort != Sort::Carry) continue;
      const std::optional<Array> result = values_.item(results_[i]).array;
      for (size_t j = 0; result && j < results_.size(); ++j) {
        if (results_[j] == results_[i] || plan_.parameters[j].sort != Sort::Carry ||
            std::ranges::count(result->pieces, next_[j].buffer, &Array::Piece::buffer) == 0) {
          continue;
        }
        values_.define(results_[i], values_.copy_of(*result));
        break;
      }
    }
  }

  // No element of a carry is copied just to hand it on: the carries trade their memory instead.
  void end_trip() {
    std::vector<size_t> with_spares;
    std::vector<bool> is_taken(results_.size());
    for (size_t i = 0; i < results_.size(); ++i) {
      Parameter& parameter = plan_.parameters[i];
      if (parameter.sort == Sort::GrownList) {
        ir::store({frame_.address(parameter.word)},
                  lists_.at(results_[i]).records + frame_.builder.integer(1));
      }
      if (parameter.sort == Sort::Number && changes(i)) values_.deliver(results_[i], next_[i]);
      if (parameter.sort != Sort::Carry) continue;
      const std::optional<size_t> holder = holder_of(i);
      if (holder && !is_taken[*holder] && !values_.is_used(next_[i].buffer)) {
        is_taken[*holder] = true;
        next_[i].data = current_[*holder].data;
        parameter.spare = -1;
      } else {
        with_spares.push_back(i);
      }
      values_.deliver(results_[i], next_[i]);
      ir::store({frame_.address(parameter.word)}, next_[i].data);
    }
    // Each type has as many carries whose memory is left over as it has spares that were filled.
    for (const size_t i : with_spares) {
      size_t j = 0;
      while (plan_.parameters[j].sort != Sort::Carry || is_taken[j] ||
             *current_[j].type.tensor() != *next_[i].type.tensor()) {
        ++j;
      }
      is_taken[j] = true;
      ir::store({frame_.address(plan_.parameters[i].spare)}, current_[j].data);
    }
  }

  void emit_trip() {
    start_trip();
    emit_calls(values_, manager_, body_, [&](const Node* call) { return emit_list_call(call); });
    copy_out_of_spares();
    end_trip();
    frame_.builder.require(values_.number(results_[0]), NativeLoop::kFinished);
  }

  Graph* body_;
  const Manager& manager_;
  Nodes results_;
  NativeLoop& plan_;
  Frame frame_;
  Values values_;
  std::vector<Place> current_, next_;  // For each parameter.
  std::unordered_map<const Node*, List> lists_;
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
