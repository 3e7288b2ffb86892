// Fetches what a compiled program reads from Python, and checks what it assumed.
#pragma once

#include <pybind11/pybind11.h>

namespace anf::python {

// Adds `Reader`, which torch_anf/_C.pyi describes.
void bind_reader(pybind11::module_& module);

}  // namespace anf::python
