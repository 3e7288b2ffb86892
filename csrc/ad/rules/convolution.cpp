#include "ad/rules/rules.h"

namespace anf::rules {

void define_convolution(Registry&) {}

}  // namespace anf::rules
