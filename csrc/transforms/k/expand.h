// Replaces requests for gradients with the code that computes them.
#pragma once

#include "transforms/k/stretches.h"

namespace anf {

// Expands each `grad` that doesn't depend on another: one order. The graph must be typed,
// and is best simplified before the next. Returns whether there was any.
bool expand_gradients(Graph* root);

// Expands every request for a gradient, innermost first, and optimises after each order.
// With `stretches`, each loop is split before K comes to it.
void differentiate(Graph* root, Stretches* stretches = nullptr);

}  // namespace anf
