// Runs a loop that has machine code.
#pragma once

#include "runtime/bindings.h"
#include "runtime/native_loop.h"

namespace anf::vm {

struct NativeContext {
  Bindings* bindings;  // Null if the program has no symbols.
  bool runs_once;      // The loop is in no other loop or recursion.
  std::function<void()> poll;
};

// Replaces the carries among `operands` by their last values. If it returns false, it has changed
// no value, and the VM must run the loop itself: that is how an error gets eager's words and the
// user's line, and how a rare case gets any code at all.
bool run_native(const NativeLoop& loop, std::span<Register> operands, const NativeContext& context);

}  // namespace anf::vm
