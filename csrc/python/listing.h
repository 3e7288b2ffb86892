// A program as plain Python data. torch_anf/_capture/listing.py describes it, and runs it.
#pragma once

#include "pipeline/expanded.h"
#include "python/convert.h"

namespace anf::python {

py::object to_listing(const Expanded& program);

}  // namespace anf::python
