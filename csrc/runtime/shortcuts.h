// Simple cases of operators on small tensors, where ATen's generality costs more than the work.
#pragma once

#include <functional>

#include "runtime/values.h"

namespace anf::vm {

// Says whether it has set the result. It declines anything unusual, errors included.
using Shortcut = std::function<bool(std::vector<IValue>& operands, IValue& result)>;

Shortcut find_shortcut(std::string_view name);  // Or null.

// self[index], for a vector of indices. It declines by giving none.
IValue gather_rows(const IValue& self, const IValue& index);
// self[index] = source. It says whether it has done so. None of them may overlap.
bool write_rows(const IValue& self, const IValue& index, const IValue& source);

}  // namespace anf::vm
