#include "ad/rules/rules.h"

namespace anf::rules {

void define_reductions(Registry&) {}

}  // namespace anf::rules
