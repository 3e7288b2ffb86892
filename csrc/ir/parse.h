// Reads the text that ir/print.h writes.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace anf {

inline constexpr int kMaxTextDepth = 200;  // Of nested graphs, calls, tuples and types.

// Finds the primitive or, after a `$`, the object that a name stands for.
using Resolver = std::function<std::optional<Value>(const std::string& name)>;

// Returns the first graph of the text, verified. Throws an Error with the line of any fault.
Graph* parse(std::string_view text, Module& module, const Resolver& resolver);

}  // namespace anf
