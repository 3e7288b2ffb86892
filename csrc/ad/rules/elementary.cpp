#include "ad/rules/rules.h"

namespace anf::rules {

void define_elementary(Registry&) {}

}  // namespace anf::rules
