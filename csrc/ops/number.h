// Python's arithmetic on bools, ints and floats, for constant folding and for the VM.
#pragma once

#include <span>

#include "ir/type.h"

namespace anf {

// Python has an answer that no `Value` holds: a large int, or a complex power.
class NumberLimit : public std::overflow_error {
  using std::overflow_error::overflow_error;
};

class ZeroDivisionError : public std::domain_error {
  using std::domain_error::domain_error;
};

struct NumberFunction {
  const char* name;
  size_t arity;
  // Throws NumberLimit, or as Python does: ZeroDivisionError, a domain or an overflow error.
  Value (*evaluate)(std::span<const Value> operands);
  // A quicker form, or null. It holds if an operand is a float and the result is finite.
  double (*on_floats)(double first, double last) = nullptr;
};

std::span<const NumberFunction> number_functions();
const NumberFunction& number_function(std::string_view name);

Type infer_number(const NumberFunction& function, std::span<const Type> operands);

}  // namespace anf
