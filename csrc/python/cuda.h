// Lets the CUDA source of real programs be read and compiled on a machine with no device.
#pragma once

#include <pybind11/pybind11.h>

namespace anf::python {

void bind_cuda(pybind11::module_& module);

}  // namespace anf::python
