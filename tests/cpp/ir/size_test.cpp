// The algebra of sizes: what it proves must hold for all values of the symbols.
#include "ir/size.h"

#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "../text.h"
#include "ir/print.h"

namespace anf::testing {
namespace {

Size at_least_two(int number) { return Size(Symbol{number}); }
Size at_least_zero(int number) { return Size(Symbol{number, Symbol::Range::AtLeastZero}); }

TEST(Size, HasOneFormForEachPolynomial) {
  const Size a = at_least_two(0);
  const Size b = at_least_zero(1);
  EXPECT_EQ((a + b) * (a - b), a * a - b * b);
  EXPECT_EQ(a + 3 - a, 3);
  EXPECT_EQ((3 * a * b - a - 1).str(), "-1*s0 + 3*s0*u1 - 1");
  EXPECT_EQ(divide_exactly(6 * a * b + 6 * b, 2 * a + 2), 3 * b);
  EXPECT_EQ(divide_exactly(a + 1, 2), std::nullopt);
  EXPECT_EQ(floor_divide(4 * a + 3, 2), 2 * a + 1);
}

TEST(Size, ProvesOnlyWhatRangesImply) {
  const Size a = at_least_two(0);
  const Size b = at_least_zero(1);
  EXPECT_TRUE((a * a).is_at_least(2 * a));
  EXPECT_FALSE(a.is_at_least(b));
  EXPECT_FALSE(b.is_at_least(1));
  EXPECT_EQ(maximum(a - 2, 0), a - 2);
  EXPECT_EQ(maximum(a - 3, 0).str(), "max(s0 - 3, 0)");
  EXPECT_EQ(floor_divide(a, b), kUnknown);
  EXPECT_FALSE(are_same(kUnknown, kUnknown));
}

TEST(Size, OverflowGivesUnknownAndAnUnboundSymbolIsAnError) {
  EXPECT_EQ(at_least_two(0) * INT64_MAX * 2, kUnknown);
  EXPECT_THROW(at_least_two(1).at(Ints{5, kUnbound}), std::logic_error);
}

TEST(Size, RandomExpressionsKeepTheirValuesAndBounds) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed, cert-*): tests repeat
  const auto pick = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
  for (int trial = 0; trial < 3000; ++trial) {
    const Ints values = {2 + pick(4), pick(3), pick(7) - 3};
    const std::function<std::pair<Size, int64_t>(int)> draw = [&](int depth) {
      using Drawn = std::pair<Size, int64_t>;
      if (depth == 0) {
        const int which = static_cast<int>(pick(4));
        const int64_t constant = pick(9) - 3;
        if (which == 3) return Drawn(constant, constant);
        return Drawn(Size(Symbol{which, static_cast<Symbol::Range>(which)}), values[which]);
      }
      const auto [a, x] = draw(depth - 1);
      const auto [b, y] = draw(static_cast<int>(pick(depth)));
      const std::array<Drawn, 6> choices = {
          {{a + b, x + y},
           {a - b, x - y},
           {a * b, x * y},
           {minimum(a, b), std::min(x, y)},
           {maximum(a, b), std::max(x, y)},
           {floor_divide(a, b), y > 0 ? x / y - (x % y < 0 ? 1 : 0) : 0}}};
      return choices.at(pick(6));
    };
    const auto [a, x] = draw(2);
    const auto [b, y] = draw(1);
    if (a.is_unknown() || b.is_unknown()) continue;
    ASSERT_EQ(a.at(values), x) << a.str();
    ASSERT_TRUE(!a.is_at_least(b) || x >= y) << a.str() << " and " << b.str();
    ASSERT_EQ(divide_exactly(a * b, b).value_or(a) * b, a * b);
  }
}

TEST(Size, ReadsBackFromItsText) {
  Module module;
  const std::string text = print(read(R"(
      fn f(x: f32[s0, max(u1 - 3, 0)]<1, 2*s0>, n: {i2}) {
        return full(({div(s0 + 1, 2)}, {-1*i2 + s0}), 0)
      })",
                                      module));
  EXPECT_EQ(count(text, "x: f32[s0, max(u1 - 3, 0)]<1, 2*s0>, n: {i2}"), 1);
  EXPECT_EQ(print(read(text, module)), text);
}

}  // namespace
}  // namespace anf::testing
