// What a compiled training step asks of autograd.
#pragma once

#include "python/convert.h"

namespace anf::python {

void bind_training(py::module_& module);

}  // namespace anf::python
