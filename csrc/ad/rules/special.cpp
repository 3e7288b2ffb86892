#include "ad/rules/rules.h"

namespace anf::rules {

void define_special(Registry&) {}

}  // namespace anf::rules
