// Rules for sampling an image at the points of a grid.
#pragma once

#include "transforms/rules/registry.h"

namespace anf::rules {

void define_sampling(Registry& rules);

}  // namespace anf::rules
