// A kernel can't run if a gradient that it reads is absent. Its calls then run one by one, which
// lets each be absorbed by the zero. This says what that path needs.
#pragma once

#include "lower/fuse.h"
#include "lower/kernel_call.h"

namespace anf::vm {

// What its members need from outside, if they are run one by one.
Nodes bases_read_by(const Unit& unit, const Locations& locations);

// What a unit's calls read from outside it, if any of that may be absent. Otherwise nothing.
Nodes slow_inputs(const Unit& unit, const KernelCall& work, const Locations& locations);

// Whether zeros can stand for an absent input: each reader adds it to a term that is present.
// `others` are the inputs that zeros already stand for.
bool can_read_as_zeros(const Node* base, const Unit& unit, const Nodes& others,
                       const Locations& locations);

}  // namespace anf::vm
