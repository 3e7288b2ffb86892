#include "ad/rules/rules.h"

namespace anf::rules {

void define_products(Registry&) {}

}  // namespace anf::rules
