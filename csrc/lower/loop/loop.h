// Compiles a loop over small state to one function in machine code. docs/kernels.md says which
// loops those are.
#pragma once

#include "ir/manager.h"
#include "runtime/native_loop.h"

namespace anf::vm {

struct CompiledLoop {
  std::shared_ptr<const NativeLoop> native;
  std::string obstacle;  // Without one, what has no machine code.
};

// The body must be typed and finalized.
CompiledLoop compile_loop(Graph* body, const Manager& manager, Layouts& layouts);

}  // namespace anf::vm
