// Parsing, compiling and running IR text in tests.
#pragma once

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include "lower/lower.h"
#include "runtime/aten_call.h"
#include "runtime/executable.h"
#include "text.h"

namespace anf::testing {

using vm::IValue;

at::Tensor tensor(const std::vector<double>& values);
// Float64 values between 0.5 and 1.5, the same for each seed.
at::Tensor sample(const Ints& sizes, int seed = 0);

void seed(uint64_t value);

// The text's first graph, specialised for these arguments, differentiated and lowered.
vm::Executable compile(const std::string& text, const std::vector<IValue>& arguments,
                       vm::Tier tier = vm::Tier::Fused);
IValue run(const std::string& text, const std::vector<IValue>& arguments,
           vm::Tier tier = vm::Tier::Fused);

::testing::AssertionResult close(const IValue& got, const at::Tensor& want,
                                 double tolerance = 1e-12);

}  // namespace anf::testing
