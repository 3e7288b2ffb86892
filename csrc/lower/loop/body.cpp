#include "lower/loop/body.h"

#include <algorithm>

#include "kernels/ir/elementary.h"
#include "lower/loop/inner.h"
#include "lower/loop/lists.h"
#include "lower/loop/numbers.h"
#include "lower/loop/tensors.h"
#include "ops/control.h"
#include "ops/shapes.h"

namespace anf::vm::loop {
namespace {

class BodyEmitter {
 public:
  BodyEmitter(Values& values, const Manager& manager)
      : values_(values), frame_(values.frame()), manager_(manager) {}

  void emit(const Node* call) {
    if (!call->primitive()) throw NoCode("a call");
    if (call->primitive()->is_random) throw NoCode("a random draw");
    if (emit_structure(call) || emit_list_call(values_, manager_, call) ||
        emit_view(values_, call) || emit_update(values_, call) || emit_elementwise(values_, call) ||
        emit_product(values_, manager_, call) || emit_matrices(values_, call) ||
        emit_indexing(values_, call) || emit_rows(values_, call) || emit_copies(values_, call) ||
        emit_convolution(values_, call) || emit_gathers(values_, call) ||
        emit_integers(values_, call) || emit_scans(values_, call)) {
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
      case Op::Loop:
        emit_inner_loop(values_, manager_, call);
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
      if (field.type.maybe_zero()) place.present = frame_.cell(ir::Scalar::Bool);
    } else if (!field.inner.empty()) {
      throw NoCode("a loop in a branch");
    } else if (!field.type.is(Kind::Zero)) {
      place.data = frame_.cell(field.type.is(Kind::List) ? ir::Scalar::I64 : scalar_of(field.type));
    }
    for (const std::vector<Field>& fields : field.cases) {
      std::vector<Place>& places = place.cases.emplace_back();
      for (const Field& inner : fields) places.push_back(scratch_for(inner));
    }
    return place;
  }

  void emit_choice(const Node* call) {
    std::vector<Item> arguments;
    for (const Node* argument : passed_by(call))
      disown(arguments.emplace_back(values_.item(argument)));
    std::vector<Place> places;
    std::vector<std::optional<Records>> lists;  // That the bodies pass on. A cell takes the count.
    for (size_t i = 0; i < call->type.elements().size(); ++i) {
      const std::optional<size_t> argument = list_passed_through(call, i);
      lists.push_back(argument ? arguments[*argument].records : std::nullopt);
      places.push_back(scratch_for(lists.back() ? Field{Kind::Int} : result_field(call, i)));
    }

    const std::vector<Graph*> bodies = bodies_of(call);
    ir::Builder& builder = frame_.builder;
    const auto side = [&](int64_t i) {
      emit_case(bodies[i], i, arguments, places);
      return ir::Values();
    };
    if (call->calls(Op::Branch)) {
      builder.choose(truth(call->operand(0)), [&] { return side(0); }, [&] { return side(1); });
    } else {
      const ir::Value index = values_.number(call->operand(0));
      const ir::Value count = builder.integer(std::ssize(bodies));
      builder.require((builder.integer(0) <= index) & (index < count), ir::kGivesUp);
      for (int64_t i = 0; i < std::ssize(bodies); ++i)
        builder.when(equal(index, builder.integer(i)), [&] { side(i); });
    }
    Item results;
    for (size_t i = 0; i < places.size(); ++i) {
      Item& result = results.elements.emplace_back(item_at(places[i]));
      std::optional<Records>& list = lists[i];
      if (!list) continue;
      list->count = result.number.value();
      result = {.records = list};
    }
    values_.define(call, std::move(results));
  }

  void emit_case(Graph* body, int64_t index, const std::vector<Item>& arguments,
                 std::vector<Place> places) {
    Values values(frame_, manager_, body);
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Node* parameter = body->parameters[i];
      const bool is_list = parameter->type.is(Kind::List) && !arguments[i].records;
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
    emit_calls(values, manager_, [&](const Node* call) {
      const bool reads_residuals =
          call->calls(Op::ListGet) && !values.item(call->operand(0)).records;
      if (reads_residuals) values.define(call, values.item(call->operand(0)));
      for (size_t i = 0; lists.contains(call) && i < places.size(); ++i) {
        if (results_of(body)[i] != call) continue;
        for (size_t n = 0; const Node* saved : residuals_in(call)) {
          values.deliver_by_end(saved, places[i].cases[index][n++]);
        }
      }
      return reads_residuals || lists.contains(call);
    });
    for (const auto& [node, place] : results) {
      const std::optional<Records> list = values.item(node).records;
      list ? ir::store({place.data}, list->count) : values.deliver(node, place);
    }
  }

  Values& values_;
  Frame& frame_;
  const Manager& manager_;
};

}  // namespace

void emit_calls(Values& values, const Manager& manager,
                const std::function<bool(const Node*)>& emit_other) {
  BodyEmitter emitter(values, manager);
  for (const Node* call : values.calls()) {
    if (values.is_defined(call)) continue;
    values.go_to(call);
    if (!emit_other(call)) emitter.emit(call);
  }
  values.finish();
}

}  // namespace anf::vm::loop
