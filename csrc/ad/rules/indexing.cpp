#include "ad/rules/rules.h"

namespace anf::rules {

void define_indexing(Registry&) {}

}  // namespace anf::rules
