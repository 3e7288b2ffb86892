#include "ad/rules/rules.h"

namespace anf::rules {

void define_views(Registry&) {}

}  // namespace anf::rules
