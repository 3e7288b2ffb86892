#include "ad/rules/rules.h"

namespace anf::rules {

void define_normalization(Registry&) {}

}  // namespace anf::rules
