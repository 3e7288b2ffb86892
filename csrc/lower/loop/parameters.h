// What each of an outermost loop's parameters is to its machine code, and which words hand it over.
#pragma once

#include "ir/manager.h"
#include "lower/loop/frame.h"

namespace anf::vm::loop {

// Fills in the plan's parameters and its count of carries. Their tensors must be on this device.
void describe_parameters(Frame& frame, const Manager& manager, Graph* body, Device device);

}  // namespace anf::vm::loop
