// What a compiled training step asks of autograd.
#pragma once

#include "python/convert.h"

namespace anf::python {

// Whether the engine would do more for this leaf tensor than add to its .grad. DDP's hooks are on
// the leaf's node, where Python can't see them.
bool needs_engine(PyObject* leaf);

void bind_training(py::module_& module);

}  // namespace anf::python
