// The one table of operators' traits.
#pragma once

#include <string_view>

#include "ir/traits.h"

namespace anf {

// By the overload's name. One with no row is element-wise if PyTorch tags it so.
Traits traits_of(std::string_view name, bool is_tagged_pointwise);

}  // namespace anf
