// Sums of sensitivities, and the lists that tapes are made of. Each takes its first operand by
// value, and works in that operand's memory if nothing else holds it.
#pragma once

#include <span>

#include "vm/values.h"

namespace anf::vm {

IValue accumulate(IValue a, IValue b);

// (sum, part, sizes, dim, start, end, step). Without a step, `start` is the index of a select.
IValue add_at(std::vector<IValue>& operands);

// Adds to whatever the key holds, which for env_set is nothing.
IValue env_add(const IValue& env, c10::ArrayRef<int64_t> keys, c10::ArrayRef<IValue> values);

// The values are moved from.
IValue list_add(IValue list, int64_t index, std::span<IValue> values);
IValue list_stack(const IValue& list, int64_t dim, const IValue& sizes);
IValue list_of(std::vector<IValue> entries);

// None, for the empty list.
inline c10::ArrayRef<IValue> entries_of(const IValue& list) {
  return list.isCapsule() ? holder(list).values : c10::ArrayRef<IValue>();
}

}  // namespace anf::vm
