// The families of built-in rules, one in each file.
#pragma once

#include "transforms/rules/registry.h"

namespace anf::rules {

void define_structure(Registry& rules);
void define_factories(Registry& rules);
void define_arithmetic(Registry& rules);
void define_elementary(Registry& rules);
void define_special(Registry& rules);
void define_reductions(Registry& rules);
void define_views(Registry& rules);
void define_indexing(Registry& rules);
void define_sorting(Registry& rules);
void define_products(Registry& rules);
void define_activations(Registry& rules);
void define_normalization(Registry& rules);
void define_convolution(Registry& rules);
void define_pooling(Registry& rules);
void define_attention(Registry& rules);
void define_losses(Registry& rules);
void define_linalg(Registry& rules);
void define_fft(Registry& rules);

}  // namespace anf::rules
