#include "kernels/ir/promote.h"

#include <gtest/gtest.h>

#include "kernels/cpu/interpreter.h"

namespace anf::kernels::ir {
namespace {

// In each text, %1 is the candidate, and has room for four floats.
std::string promoted(const char* text) {
  const Function function = promote(parse(text), std::array{Private{1, 16}}, 64);
  verify(function);
  return print(function);
}

TEST(KernelPromotion, AScalarStoreReachesAVectorLoad) {
  EXPECT_EQ(promoted(R"({ %0:ptr =
  %1:ptr = load %0
  %2:f32x4 = load %0
  store %1 %2
  %3:i64 = constant 8
  %4:ptr = offset %1 %3
  %5:f32 = constant 7
  store %4 %5
  %6:f32x4 = load %1
  store %0 %6
yield })"),
            R"({ %0:ptr =
  %2:f32x4 = load %0
  %5:f32 = constant 7
  %6:f32x4 = splat %5
  %7:i64 = constant 0
  %8:i64 = constant 1
  %9:i64 = constant 6
  %10:i64 = constant 3
  %11:f32x4 = shuffle %2 %6 %7 %8 %9 %10
  store %0 %11
yield }
)");
}

TEST(KernelPromotion, MemoryThatALoopWritesBecomesItsCarry) {
  const std::string text = promoted(R"({ %0:ptr =
  %1:ptr = load %0
  %2:f32x4 = constant 1
  store %1 %2
  %3:b8 = constant 1
  while %3 {  =
    %4:f32x4 = load %1
    %5:f32x4 = add %4 %4
    store %1 %5
    %6:f32 = load %1
    %7:f32 = constant 5
    %8:b8 = less %6 %7
  yield %8 }
  %9:f32x4 = load %1
  store %0 %9
yield })");
  EXPECT_EQ(text, R"({ %0:ptr =
  %2:f32x4 = constant 1
  %3:b8 = constant 1
  %9:f32x4 = while %3 %2 { %4:f32x4 =
    %5:f32x4 = add %4 %4
    %6:f32 = extract %5 0
    %7:f32 = constant 5
    %8:b8 = less %6 %7
  yield %8 %5 }
  store %0 %9
yield }
)");
  alignas(8) std::array<float, 4> result{};
  EXPECT_EQ(cpu::interpret(parse(text), reinterpret_cast<void* const*>(result.data())), 0);
  EXPECT_EQ(result, (std::array<float, 4>{8, 8, 8, 8}));
}

TEST(KernelPromotion, MemoryStaysIfARunTimeIndexReachesIt) {
  const char* text = R"({ %0:ptr =
  %1:ptr = load %0
  %2:f32x4 = load %0
  store %1 %2
  %3:i64 = load %0
  %4:ptr = offset %1 %3
  %5:f32 = load %4
  store %0 %5
yield }
)";
  EXPECT_EQ(promoted(text), text);
}

}  // namespace
}  // namespace anf::kernels::ir
