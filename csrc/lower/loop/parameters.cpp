#include "lower/loop/parameters.h"

#include "lower/locations.h"
#include "lower/loop/numbers.h"
#include "lower/loop/trips.h"
#include "ops/control.h"

namespace anf::vm::loop {
namespace {

NativeLoop::Parameter describe_parameter(Frame& frame, const Manager& manager, Graph* body,
                                         size_t i, Device device) {
  using Sort = NativeLoop::Parameter::Sort;
  const Node* node = body->parameters[i];
  const Type& type = node->type;
  const bool is_carry = changes(body, i);
  if (type.is(Kind::Token) || type.is(Kind::Zero) ||
      (!is_carry && i > 0 && manager.uses(node).empty())) {
    return {};
  }
  NativeLoop::Parameter parameter{.type = type, .word = frame.add_word()};
  if (type.is(Kind::List)) {
    parameter.sort = is_carry ? Sort::GrownList : Sort::ReadList;
    parameter.fields = is_carry ? fields_appended(body, i) : fields_read_from(manager, node);
    if (is_carry) parameter.most_added = occasional_entries(body, i);
    add_words(frame, parameter.fields);
    return parameter;
  }
  if (!type.tensor()) {
    parameter.sort = Sort::Number;
    parameter.type = kind_of_number(type);
    return parameter;
  }
  if (!is_addressable(type) || type.tensor()->device != device)
    throw NoCode("a value of type " + type.str());
  if (type.maybe_zero()) parameter.present = frame.add_word();
  parameter.sort = is_carry ? Sort::Carry : Sort::Invariant;
  if (is_carry) parameter.type = carried_type(body, i);
  return parameter;
}

}  // namespace

void describe_parameters(Frame& frame, const Manager& manager, Graph* body, Device device) {
  frame.plan.carries = results_of(body).size();
  for (size_t i = 0; i < body->parameters.size(); ++i)
    frame.plan.parameters.push_back(describe_parameter(frame, manager, body, i, device));
}

}  // namespace anf::vm::loop
