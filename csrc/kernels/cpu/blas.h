// Matrix products through ATen, and so through the BLAS that torch was built with.
#pragma once

#include <memory>

#include "kernels/region.h"

namespace anf::kernels::cpu {

std::unique_ptr<const Kernel> prepare_blas(const Product& product);

}  // namespace anf::kernels::cpu
