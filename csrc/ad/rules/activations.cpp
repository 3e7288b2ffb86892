#include "ad/rules/rules.h"

namespace anf::rules {

void define_activations(Registry&) {}

}  // namespace anf::rules
