// Walks a tape backwards.
#pragma once

#include "autograd/tape/tape.h"

namespace anf::tape {

// Is told the name of each of PyTorch's own nodes that will stand in for a rule.
using Report = std::function<void(const std::string&)>;

// One gradient for each of the tape's sources. It is undefined if it isn't wanted or reached.
variable_list backward(const Tape& tape, const edge_list& roots, variable_list douts,
                       const std::vector<bool>& wanted, const Report& report);

}  // namespace anf::tape
