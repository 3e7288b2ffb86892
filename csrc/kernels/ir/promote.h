// Keeps small pieces of memory in registers.
//
// Each nest stores its results, and the next loads them. For a few elements that wait costs more
// than the arithmetic, most of all when they are stored one by one and loaded as a vector.
#pragma once

#include <span>

#include "kernels/ir/function.h"

namespace anf::kernels::ir {

// Memory that is reached only from this pointer, and holds nothing before the pointer is defined.
struct Private {
  Id pointer;
  int64_t bytes;
};

// Replaces the loads and stores of each whose accesses are all of one type, at constant places.
Function promote(const Function& function, std::span<const Private> candidates, int vector_bytes);

}  // namespace anf::kernels::ir
