#pragma once

#include "runtime/bytecode.h"

namespace anf::vm {

enum class Tier : uint8_t {
  Aten,   // Every operator goes through the dispatcher, as subclasses and dispatch modes need.
  Fused,  // Kernels on raw memory take over wherever the types allow.
};

// `root` must be typed and finalized, and capture nothing.
Bytecode lower(Graph* root, Tier tier);

}  // namespace anf::vm
