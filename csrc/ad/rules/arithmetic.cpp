#include "ad/rules/rules.h"

namespace anf::rules {

void define_arithmetic(Registry&) {}

}  // namespace anf::rules
