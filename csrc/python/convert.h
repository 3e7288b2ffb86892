// Between Python's objects and the IR's or the VM's. All need the GIL.
#pragma once

#include <ATen/core/ivalue.h>
#include <pybind11/pybind11.h>

#include "ir/graph.h"

namespace anf::python {

namespace py = pybind11;

// Throws Unsupported for an object that the IR has no constant for.
Value to_value(py::handle object);
py::object from_value(const Value& value);

// Types are spelled as in torch_anf/_C.pyi. A type with a known value is given as that value.
Type to_type(py::handle spec);
py::object from_type(const Type& type);

// Tensors, numbers, None, and lists or tuples of them. Throws Unsupported for anything else.
c10::IValue to_runtime(py::handle object);
c10::IValue to_argument(
    py::handle object);  // The same, but a sequence becomes one of the VM's lists.
py::object from_runtime(c10::IValue value);

// Sizes with symbols, and their arithmetic.
void bind_sizes(py::module_& module);

}  // namespace anf::python
