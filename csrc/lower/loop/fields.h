// The records of the lists that a loop writes and reads, as the types of their fields.
#pragma once

#include "ir/manager.h"
#include "lower/loop/frame.h"

namespace anf::vm::loop {

using Field = NativeLoop::Field;
using Fields = std::vector<Field>;

bool is_append(const Node* call);

// How a list comes from an earlier one in its body.
struct ListHistory {
  const Node* origin;
  std::vector<const Node*> appends;  // Last to first, on every path through the branches between.
};
ListHistory history_of_list(const Node* list);
// The argument of a branch that this result is, with whatever its bodies append.
std::optional<size_t> list_passed_through(const Node* choice, size_t index);

// The most entries that a trip may add to this carry, if a branch decides that.
std::optional<int64_t> occasional_entries(Graph* body, size_t carry);
// The appends from a list to its next value, first to last. None may be in a branch.
std::vector<const Node*> appends_between(const Node* list, const Node* result);
// What a body's result holds, if that is a list of a branch's residuals.
NodeSpan residuals_in(const Node* list);

// Of the list that is this carry of a loop's body.
Fields fields_appended(Graph* body, size_t carry);
// As the calls of list_get expect them, of a list that is a body's parameter.
Fields fields_read_from(const Manager& manager, const Node* list);
// Whether a call of list_get expects these fields.
bool can_read(const Manager& manager, const Node* call, const Fields& fields);
// For one result of a branch. Its residuals get a case for each of its bodies.
Field result_field(const Node* choice, size_t index);

// Gives each field the words that will point to its columns.
void add_words(Frame& frame, Fields& fields);

}  // namespace anf::vm::loop
