// The sum, zeros and ones of sensitivities of any structure. Each is a HyperMap.
#pragma once

#include "composite/meta_graph.h"

namespace anf {

Node* add_sensitivities(const Builder& builder, Node* a, Node* b);

// (primal) -> ones for each tensor that can have a gradient.
const std::shared_ptr<const MetaGraph>& ones_like();

// (sensitivity, primal) -> the sensitivity, with real zeros where a tensor's gradient is absent.
const std::shared_ptr<const MetaGraph>& fill_zeros();

}  // namespace anf
