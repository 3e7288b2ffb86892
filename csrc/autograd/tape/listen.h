// Hears the operators that have rules, just above autograd, and records them on the open tapes.
#pragma once

#include "autograd/tape/tape.h"

namespace anf::tape {

// A tape hears the calls of the thread that opened it.
void open(std::shared_ptr<Tape> tape);
void close(const std::shared_ptr<Tape>& tape);

}  // namespace anf::tape
