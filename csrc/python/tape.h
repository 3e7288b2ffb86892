// The classes behind torch_anf.Tape.
#pragma once

#include "python/convert.h"

namespace anf::python {

void bind_tape(py::module_& module);

}  // namespace anf::python
