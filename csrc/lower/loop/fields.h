// The records of the lists that a loop writes and reads, as the types of their fields.
#pragma once

#include "ir/manager.h"
#include "lower/loop/frame.h"

namespace anf::vm::loop {

using Field = NativeLoop::Field;
using Fields = std::vector<Field>;

// The calls of list_add from a list to its next value, first to last. Each must append.
std::vector<const Node*> appends_between(const Node* list, const Node* result);
// What a body's result holds, if that is a list of a branch's residuals.
NodeSpan residuals_in(const Node* list);

// Of the list that is this carry of a loop's body.
Fields fields_appended(Graph* body, size_t carry);
// As the calls of list_get expect them, of a list that is a body's parameter.
Fields fields_read_from(const Manager& manager, const Node* list);
// For one result of a branch. Its residuals get a case for each of its bodies.
Field result_field(const Node* choice, size_t index);

// Gives each field the words that will point to its columns.
void add_words(Frame& frame, Fields& fields);

}  // namespace anf::vm::loop
