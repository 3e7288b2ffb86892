#include "ad/rules/rules.h"

namespace anf::rules {

void define_sorting(Registry&) {}

}  // namespace anf::rules
