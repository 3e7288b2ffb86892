#include "lower/loop/fields.h"

#include <algorithm>

#include "lower/loop/numbers.h"
#include "ops/control.h"

namespace anf::vm::loop {
namespace {

// As it is kept in a list, or handed out of a branch.
Type stored_type(const Type& type) {
  if (type.is(Kind::Zero) || type.is(Kind::Token)) return Kind::Zero;
  if (type.is(Kind::List)) return Kind::List;
  const TensorType* tensor = type.tensor();
  if (!tensor) return kind_of_number(type);
  if (!tensor->has_sizes()) throw NoCode("a value of type " + type.str());
  const Type dense = TensorType::dense(tensor->dtype, tensor->device, tensor->sizes);
  return type.maybe_zero() ? dense.or_zero() : dense;
}

bool are_same_fields(const Fields& a, const Fields& b) {
  return std::ranges::equal(a, b, [](const Field& x, const Field& y) {
    return x.type == y.type && std::ranges::equal(x.cases, y.cases, are_same_fields) &&
           are_same_fields(x.inner, y.inner);
  });
}

Field field_written(const Node* node) {
  if (!node->type.is(Kind::List)) return {stored_type(node->type)};
  const Node* control = node->calls(Op::GetItem) ? node->operand(0) : nullptr;
  if (!control || !(chooses_body(control) || control->calls(Op::Loop)))
    throw NoCode("a list in a list");
  const auto index = static_cast<size_t>(node->operand(1)->type.integer().value());
  if (chooses_body(control)) return result_field(control, index);
  return {.type = Kind::List, .inner = fields_appended(bodies_of(control)[0], index)};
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

Fields fields_read(const Manager& manager, const Node* call);

// A list in a list goes to one branch or to one loop, whose bodies say what is in it.
void add_contents(const Manager& manager, const Node* list, Field& field) {
  for (const auto [control, position] : manager.uses(list)) {
    if (control && control->calls(Op::ListSize)) continue;
    if (!control || !is_control(control) || !field.cases.empty() || !field.inner.empty())
      throw NoCode("a list in a list");
    for (const Graph* body : bodies_of(control)) {
      const Node* parameter = body->parameters[position - first_argument(control)];
      if (control->calls(Op::Loop)) {
        field.inner = fields_read_from(manager, parameter);
      } else {
        const Node* read = residuals_read(manager, parameter);
        field.cases.push_back(read ? fields_read(manager, read) : Fields());
      }
    }
  }
}

Fields fields_read(const Manager& manager, const Node* call) {
  if (!call->type.is(Kind::Tuple)) throw NoCode("a read of a list");
  Fields fields(call->type.elements().size(), Field{Kind::Zero});
  for (const Use& use : manager.uses(call)) {
    if (!use.user || !use.user->calls(Op::GetItem)) throw NoCode("a read of a list");
    Field& field = fields.at(use.user->operand(1)->type.integer().value());
    field.type = stored_type(use.user->type);
    if (field.type.is(Kind::List)) add_contents(manager, use.user, field);
  }
  return fields;
}

}  // namespace

std::vector<const Node*> appends_between(const Node* list, const Node* result) {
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

NodeSpan residuals_in(const Node* list) {
  if (list->type.is(Kind::Zero)) return {};
  if (!list->calls(Op::ListAdd) || !list->operand(0)->type.is(Kind::Zero) ||
      list->operand(1)->type.integer() != 0) {
    throw NoCode("a list that grows in a branch");
  }
  return list->operands().subspan(2);
}

Fields fields_appended(Graph* body, size_t carry) {
  Fields fields;
  for (const Node* append : appends_between(body->parameters[carry], results_of(body)[carry])) {
    for (const Node* entry : append->operands().subspan(2)) fields.push_back(field_written(entry));
  }
  if (fields.empty()) throw NoCode("a list that is only passed on");
  return fields;
}

Fields fields_read_from(const Manager& manager, const Node* list) {
  Fields fields;
  for (const Use& use : manager.uses(list)) {
    if (!use.user || !use.user->calls(Op::ListGet)) continue;
    Fields read = fields_read(manager, use.user);
    if (!fields.empty() && !are_same_fields(fields, read))
      throw NoCode("a list that is read in two ways");
    fields = std::move(read);
  }
  if (fields.empty()) throw NoCode("a list that is only passed on");
  return fields;
}

Field result_field(const Node* choice, size_t index) {
  Field field{stored_type(choice->type.elements().at(index))};
  if (!field.type.is(Kind::List)) return field;
  for (Graph* body : bodies_of(choice)) {
    Fields& fields = field.cases.emplace_back();
    for (const Node* saved : residuals_in(results_of(body)[index]))
      fields.push_back(field_written(saved));
  }
  return field;
}

void add_words(Frame& frame, Fields& fields) {
  for (Field& field : fields) {
    if (field.type.is(Kind::Zero)) continue;
    field.data = frame.add_word();
    if (field.type.maybe_zero()) field.present = frame.add_word();
    for (Fields& inner : field.cases) add_words(frame, inner);
    if (field.inner.empty()) continue;
    field.records = frame.add_word();
    field.capacity = frame.add_word();
    add_words(frame, field.inner);
  }
}

}  // namespace anf::vm::loop
