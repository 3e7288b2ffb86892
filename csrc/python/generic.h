// MultitypeFuncGraph's choice and HyperMap's walk, over Python's classes and containers.
#pragma once

#include <pybind11/pybind11.h>

namespace anf::python {

void bind_generic(pybind11::module_& module);

}  // namespace anf::python
