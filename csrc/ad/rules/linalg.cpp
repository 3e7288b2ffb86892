#include "ad/rules/rules.h"

namespace anf::rules {

void define_linalg(Registry&) {}

}  // namespace anf::rules
