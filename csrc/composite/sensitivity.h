// The sum, zeros and ones of sensitivities of any structure. Each is a HyperMap.
#pragma once

#include "composite/meta_graph.h"

namespace anf {

Node* add_sensitivities(const Builder& builder, Node* a, Node* b);

// Ones for each tensor of `primal` that can have a gradient.
Node* ones_like(const Builder& builder, Node* primal);

// Puts real zeros where the gradient of a tensor of `primal` is absent.
Node* fill_zeros(const Builder& builder, Node* sensitivity, Node* primal);

}  // namespace anf
