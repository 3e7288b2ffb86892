// Python's arithmetic on the numbers in a loop. ops/number.cpp says what each function means.
#pragma once

#include "lower/loop/frame.h"

namespace anf::vm::loop {

// These refuse any other type.
Kind kind_of_number(const Type& number);
ir::Scalar scalar_of(const Type& number);

// The code gives up wherever Python raises, and at some large ints that would need more care.
ir::Value emit_number(std::string_view name, ir::Values operands, ir::Scalar result);

}  // namespace anf::vm::loop
