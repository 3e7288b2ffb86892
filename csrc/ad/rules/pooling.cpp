#include "ad/rules/rules.h"

namespace anf::rules {

void define_pooling(Registry&) {}

}  // namespace anf::rules
