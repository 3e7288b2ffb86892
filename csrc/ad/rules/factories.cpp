#include "ad/rules/rules.h"

namespace anf::rules {

void define_factories(Registry&) {}

}  // namespace anf::rules
