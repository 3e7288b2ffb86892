// Estimates of work, in the multiply-adds of a matrix product. They choose between the modes.
#pragma once

#include "transforms/taylor/rows.h"

namespace anf::taylor {

double work_of(const Node* call);

// What K would make of these row-wise requests.
double reverse_work(Rows& rows, std::span<const Request* const> requests);

}  // namespace anf::taylor
