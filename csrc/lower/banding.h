// Joins kernels over the same rows into one, which runs them a band of rows at a time.
#pragma once

#include "runtime/bytecode.h"

namespace anf::vm {

// Whether products that read a matrix of this type are likely to be run in bands.
bool suits_bands(const Type& type);

// For code whose memory is not yet planned, in which each register is written once.
void join_in_bands(Code& code);

}  // namespace anf::vm
