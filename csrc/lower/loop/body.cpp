#include "lower/loop/body.h"

#include <algorithm>

#include "kernels/ir/elementary.h"
#include "lower/loop/numbers.h"
#include "lower/loop/tensors.h"
#include "ops/control.h"
#include "ops/shapes.h"

namespace anf::vm::loop {
namespace {

// As it is kept in a list, or handed out of a branch.
Type stored_type(const Type& type) {
  if (type.is(Kind::Zero) || type.is(Kind::Token)) return Kind::Zero;
  if (type.is(Kind::List)) return Kind::List;
  const TensorType* tensor = type.tensor();
  if (!tensor) return kind_of_number(type);
  if (!tensor->has_sizes() || !tensor->device.is_cpu())
    throw NoCode("a value of type " + type.str());
  const Type dense = TensorType::dense(tensor->dtype, tensor->device, tensor->sizes);
  return type.maybe_zero() ? dense.or_zero() : dense;
}

// What a body's result holds, if that is a list of residuals.
NodeSpan residuals_in(const Node* list) {
  if (list->type.is(Kind::Zero)) return {};
  if (!list->calls(Op::ListAdd) || !list->operand(0)->type.is(Kind::Zero) ||
      list->operand(1)->type.integer() != 0) {
    throw NoCode("a list that grows in a branch");
  }
  return list->operands().subspan(2);
}

Field result_field(const Node* choice, size_t index) {
  Field field{stored_type(choice->type.elements().at(index))};
  if (!field.type.is(Kind::List)) return field;
  for (Graph* body : bodies_of(choice)) {
    std::vector<Field>& fields = field.cases.emplace_back();
    for (const Node* saved : residuals_in(results_of(body)[index]))
      fields.push_back(field_written(saved));
  }
  return field;
}

// The one call of list_get that a branch's body makes of its residuals, or null.
const Node* residuals_read(const Manager& manager, const Node* parameter) {
  const auto uses = manager.uses(parameter);
  if (uses.empty()) return nullptr;
  const Node* read = uses[0].user;
  if (uses.size() > 1 || !read || !read->calls(Op::ListGet) ||
      read->operand(1)->type.integer() != 0) {
    throw NoCode("a list that a branch reads");
  }
  return read;
}

class BodyEmitter {
 public:
  BodyEmitter(Values& values, const Manager& manager)
      : values_(values), frame_(values.frame()), manager_(manager) {}

  void emit(const Node* call) {
    if (!call->primitive()) throw NoCode("a call");
    if (call->primitive()->is_random) throw NoCode("a random draw");
    if (emit_structure(call) || emit_view(values_, call) || emit_update(values_, call) ||
        emit_elementwise(values_, call) || emit_product(values_, manager_, call) ||
        emit_matrices(values_, call) || emit_indexing(values_, call) || emit_rows(values_, call)) {
      return;
    }
    throw NoCode(call->primitive()->label);
  }

 private:
  void define_number(const Node* call, ir::Value number) {
    values_.define(call, Item{.number = number});
  }

  ir::Value truth(const Node* node) { return convert(values_.number(node), ir::Scalar::Bool); }

  bool emit_structure(const Node* call) {
    switch (call->primitive()->op) {
      case Op::Tuple: {
        Item tuple;
        for (const Node* element : call->operands())
          tuple.elements.push_back(values_.item(element));
        values_.define(call, std::move(tuple));
        return true;
      }
      case Op::GetItem:
        values_.define(call, element_of(call));
        return true;
      case Op::After:
        values_.define(call, values_.item(call->operand(0)));
        return true;
      case Op::Present: {
        const std::optional<Array> gradient = element_of(call).array;
        const Presence present = gradient ? gradient->present : frame_.builder.boolean(false);
        define_number(call, present ? *present : frame_.builder.boolean(true));
        return true;
      }
      case Op::Number: {
        ir::Values operands;
        for (const Node* operand : call->operands()) operands.push_back(values_.number(operand));
        define_number(call, emit_number(call->primitive()->name, operands, scalar_of(call->type)));
        return true;
      }
      case Op::Exit:
        frame_.builder.require(truth(call->operand(0)), ir::kGivesUp);
        values_.define(call, Item());
        return true;
      case Op::Branch:
      case Op::SwitchLayer:
        emit_choice(call);
        return true;
      default:
        return call->calls("_local_scalar_dense") && emit_item(call);
    }
  }

  Item element_of(const Node* call) {
    const Item tuple = values_.item(call->operand(0));
    const auto index = wrap_dim(call->operand(1)->type, std::ssize(tuple.elements));
    if (!index) throw NoCode("an item that only a run can tell");
    return tuple.elements[*index];
  }

  bool emit_item(const Node* call) {
    const Array one = values_.plain(call->operand(0));
    if (product_of(one.sizes) != 1) return false;
    define_number(call,
                  convert(ir::load({scalar_of(one.dtype)}, {one.data()}), scalar_of(call->type)));
    return true;
  }

  Place scratch_for(const Field& field) {
    Place place{field.type};
    if (const TensorType* type = field.type.tensor()) {
      const Array memory = values_.scratch(*type);
      place.data = memory.data();
      place.buffer = memory.pieces[0].buffer;
      if (field.type.maybe_zero()) place.present = frame_.address(frame_.add_word());
    } else if (!field.type.is(Kind::Zero)) {
      place.data = frame_.address(frame_.add_word());
    }
    for (const std::vector<Field>& fields : field.cases) {
      std::vector<Place>& places = place.cases.emplace_back();
      for (const Field& inner : fields) places.push_back(scratch_for(inner));
    }
    return place;
  }

  // To a body, the memory of the code around it is not its own.
  static void disown(Item& item) {
    for (size_t i = 0; item.array && i < item.array->pieces.size(); ++i)
      item.array->pieces[i].buffer = -1;
    std::ranges::for_each(item.elements, [](Item& element) { disown(element); });
  }

  static void disown(Place& place) {
    place.buffer = -1;
    for (std::vector<Place>& places : place.cases) {
      std::ranges::for_each(places, [](Place& inner) { disown(inner); });
    }
  }

  void emit_choice(const Node* call) {
    std::vector<Item> arguments;
    for (const Node* argument : passed_by(call))
      disown(arguments.emplace_back(values_.item(argument)));
    std::vector<Place> places;
    for (size_t i = 0; i < call->type.elements().size(); ++i)
      places.push_back(scratch_for(result_field(call, i)));

    const std::vector<Graph*> bodies = bodies_of(call);
    ir::Builder& builder = frame_.builder;
    const ir::Value index = call->calls(Op::Branch)
                                ? convert(!truth(call->operand(0)), ir::Scalar::I64)
                                : values_.number(call->operand(0));
    builder.require((builder.integer(0) <= index) & (index < builder.integer(std::ssize(bodies))),
                    ir::kGivesUp);
    for (int64_t i = 0; i < std::ssize(bodies); ++i) {
      builder.when(equal(index, builder.integer(i)),
                   [&] { emit_case(bodies[i], i, arguments, places); });
    }
    Item results;
    for (const Place& place : places) results.elements.push_back(item_at(place));
    values_.define(call, std::move(results));
  }

  void emit_case(Graph* body, int64_t index, const std::vector<Item>& arguments,
                 std::vector<Place> places) {
    Values values(frame_, manager_, body);
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Node* parameter = body->parameters[i];
      const bool is_list = parameter->type.is(Kind::List);
      if (is_list && std::ssize(arguments[i].elements) <= index)
        throw NoCode("a list that a branch reads");
      if (parameter->type.tensor() && !arguments[i].array) throw NoCode("an absent argument");
      values.define(parameter, is_list ? arguments[i].elements[index] : arguments[i]);
    }
    std::vector<std::pair<const Node*, Place>> results;
    NodeSet lists;
    for (size_t i = 0; i < places.size(); ++i) {
      const Node* result = results_of(body)[i];
      disown(places[i]);
      if (!places[i].type.is(Kind::List)) {
        results.emplace_back(result, places[i]);
        continue;
      }
      lists.insert(result);
      ir::store({places[i].data}, frame_.builder.integer(index));
      for (size_t n = 0; const Node* saved : residuals_in(result)) {
        values.prefer(saved, places[i].cases[index][n++]);
      }
    }
    for (const auto& [node, place] : results) values.prefer(node, place);
    emit_calls(values, manager_, body, [&](const Node* call) {
      if (call->calls(Op::ListGet)) values.define(call, values.item(call->operand(0)));
      for (size_t i = 0; lists.contains(call) && i < places.size(); ++i) {
        if (results_of(body)[i] != call) continue;
        for (size_t n = 0; const Node* saved : residuals_in(call)) {
          values.deliver_by_end(saved, places[i].cases[index][n++]);
        }
      }
      return call->calls(Op::ListGet) || lists.contains(call);
    });
    for (const auto& [node, place] : results) values.deliver(node, place);
  }

  Values& values_;
  Frame& frame_;
  const Manager& manager_;
};

}  // namespace

Field field_written(const Node* node) {
  if (!node->type.is(Kind::List)) return {stored_type(node->type)};
  if (!node->calls(Op::GetItem) || !chooses_body(node->operand(0)))
    throw NoCode("a list in a list");
  return result_field(node->operand(0), node->operand(1)->type.integer().value());
}

std::vector<Field> fields_read(const Manager& manager, const Node* call) {
  if (!call->type.is(Kind::Tuple)) throw NoCode("a read of a list");
  std::vector<Field> fields(call->type.elements().size(), Field{Kind::Zero});
  for (const Use& use : manager.uses(call)) {
    if (!use.user || !use.user->calls(Op::GetItem)) throw NoCode("a read of a list");
    Field& field = fields.at(use.user->operand(1)->type.integer().value());
    field.type = stored_type(use.user->type);
    for (const auto [choice, position] :
         field.type.is(Kind::List) ? manager.uses(use.user) : std::span<const Use>()) {
      if (!choice || !chooses_body(choice) || !field.cases.empty())
        throw NoCode("a list in a list");
      for (const Graph* body : bodies_of(choice)) {
        const Node* read =
            residuals_read(manager, body->parameters[position - first_argument(choice)]);
        field.cases.push_back(read ? fields_read(manager, read) : std::vector<Field>());
      }
    }
  }
  return fields;
}

void emit_calls(Values& values, const Manager& manager, const Graph* body,
                const std::function<bool(const Node*)>& emit_other) {
  BodyEmitter emitter(values, manager);
  for (const Node* call : manager.calls(body)) {
    if (call == body->output || values.is_defined(call)) continue;
    values.go_to(call);
    if (!emit_other(call)) emitter.emit(call);
  }
  values.finish();
}

}  // namespace anf::vm::loop
