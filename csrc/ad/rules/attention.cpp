#include "ad/rules/rules.h"

namespace anf::rules {

void define_attention(Registry&) {}

}  // namespace anf::rules
