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

// Adds the appends that the bodies make, if all of them continue the same argument.
std::optional<size_t> follow_list(const Node* choice, size_t index,
                                  std::vector<const Node*>& appends) {
  std::optional<size_t> argument;
  std::vector<const Node*> all = appends;
  for (Graph* body : bodies_of(choice)) {
    const ListHistory history = history_of_list(results_of(body)[index]);
    const auto found = std::ranges::find(body->parameters, history.origin);
    const auto position = static_cast<size_t>(found - body->parameters.begin());
    if (found == body->parameters.end() || argument.value_or(position) != position) return {};
    argument = position;
    all.insert(all.end(), history.appends.begin(), history.appends.end());
  }
  appends = std::move(all);
  return argument;
}

// The gradient of a user's list has one type of entry, however many are read at once.
Fields records_read(const Manager& manager, const Node* call) {
  Fields fields = fields_read(manager, call);
  const auto is_alike = [&](const Field& x) {
    return x.type.tensor() && x.type.maybe_zero() && x.type == fields[0].type;
  };
  if (fields.size() > 1 && std::ranges::all_of(fields, is_alike)) fields.resize(1);
  return fields;
}

// In the list's own body, or in one that it is passed to.
const Node* first_read(const Manager& manager, const Node* list) {
  for (const auto [user, position] : manager.uses(list)) {
    if (user && user->calls(Op::ListGet)) return user;
    if (!user || !(chooses_body(user) || user->calls(Op::Loop))) continue;
    for (const Graph* body : bodies_of(user)) {
      const Node* read = first_read(manager, body->parameters[position - first_argument(user)]);
      if (read) return read;
    }
  }
  return nullptr;
}

}  // namespace

bool is_append(const Node* call) {
  const Node* index = call->calls(Op::ListAdd) ? call->operand(1) : nullptr;
  return index && index->calls(Op::ListSize) && index->operand(0) == call->operand(0);
}

ListHistory history_of_list(const Node* list) {
  ListHistory history{list};
  while (true) {
    const Node* next = history.origin;
    if (is_append(next)) {
      history.appends.push_back(next);
      history.origin = next->operand(0);
      continue;
    }
    if (!next->calls(Op::GetItem) || !chooses_body(next->operand(0))) return history;
    const auto index = static_cast<size_t>(next->operand(1)->type.integer().value());
    const auto argument = follow_list(next->operand(0), index, history.appends);
    if (!argument) return history;
    history.origin = passed_by(next->operand(0))[*argument];
  }
}

std::optional<size_t> list_passed_through(const Node* choice, size_t index) {
  std::vector<const Node*> appends;
  if (!choice->type.elements().at(index).is(Kind::List)) return std::nullopt;
  return follow_list(choice, index, appends);
}

std::optional<int64_t> occasional_entries(Graph* body, size_t carry) {
  const ListHistory history = history_of_list(results_of(body)[carry]);
  const auto is_in_branch = [&](const Node* append) { return append->graph != body; };
  if (history.origin != body->parameters[carry] ||
      std::ranges::none_of(history.appends, is_in_branch)) {
    return std::nullopt;
  }
  int64_t entries = 0;
  for (const Node* append : history.appends) entries += std::ssize(append->operands()) - 2;
  return entries;
}

std::vector<const Node*> appends_between(const Node* list, const Node* result) {
  std::vector<const Node*> appends;
  for (; result != list; result = result->operand(0)) {
    if (!is_append(result)) throw NoCode("a list that changes other than by appends");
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
  const Node* last = results_of(body)[carry];
  const bool is_occasional = occasional_entries(body, carry).has_value();
  Fields fields;
  for (const Node* append : is_occasional ? history_of_list(last).appends
                                          : appends_between(body->parameters[carry], last)) {
    for (const Node* entry : append->operands().subspan(2)) fields.push_back(field_written(entry));
  }
  if (fields.empty()) throw NoCode("a list that is only passed on");
  if (!is_occasional) return fields;
  const auto differs = [&](const Field& x) {
    return x.type != fields[0].type || x.type.is(Kind::List);
  };
  if (std::ranges::any_of(fields, differs)) throw NoCode("a list of several types");
  return {fields[0]};
}

Fields fields_read_from(const Manager& manager, const Node* list) {
  const Node* read = first_read(manager, list);
  if (!read) throw NoCode("a list that is only passed on");
  return records_read(manager, read);
}

bool can_read(const Manager& manager, const Node* call, const Fields& fields) {
  return are_same_fields(records_read(manager, call), fields);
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
