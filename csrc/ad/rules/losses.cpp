#include "ad/rules/rules.h"

namespace anf::rules {

void define_losses(Registry&) {}

}  // namespace anf::rules
