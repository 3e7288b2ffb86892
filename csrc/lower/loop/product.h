// Matrix products inside a loop.
#pragma once

#include "lower/loop/array.h"

namespace anf::vm::loop {

// out = left @ right, or with `adds`, out += left @ right. All are plain matrices, or batches of as
// many. A small product is written out, and a large one calls the library's kernel.
void emit_product(Frame& frame, const Array& left, const Array& right, const Array& out, bool adds);

}  // namespace anf::vm::loop
