#include "ad/rules/rules.h"

namespace anf::rules {

void define_fft(Registry&) {}

}  // namespace anf::rules
