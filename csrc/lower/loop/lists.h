// Calls on the lists that lie in columns.
#pragma once

#include "lower/loop/fields.h"
#include "lower/loop/values.h"

namespace anf::vm::loop {

Place place_in_list(Frame& frame, const Field& field, ir::Value record);

// Says whether the call sizes, reads or appends to an item that has records, and has then given it
// a value.
bool emit_list_call(Values& values, const Manager& manager, const Node* call);

}  // namespace anf::vm::loop
