// Shape functions, against what ATen really returns.
#include "ops/shapes.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "../support.h"
#include "ops/primitives.h"

namespace anf::testing {
namespace {

class Shapes : public ::testing::Test {
 protected:
  int64_t pick(int64_t low, int64_t high) {
    return std::uniform_int_distribution<int64_t>(low, high)(random_);
  }

  Ints some_sizes() {
    Ints sizes(pick(1, 4));
    for (int64_t& size : sizes) size = pick(1, 4);
    return sizes;
  }

  Ints some_order(size_t rank) {
    Ints order(rank);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    return order;
  }

  // Permuted in memory, and sometimes with gaps or a broadcast dimension.
  at::Tensor some_tensor(const Ints& sizes) {
    Ints strides(sizes.size());
    int64_t step = 1;
    for (int64_t d : some_order(sizes.size())) {
      strides[d] = pick(0, 9) == 0 ? 0 : step;
      step *= sizes[d] + (pick(0, 3) == 0 ? 1 : 0);
    }
    return sample({step}).as_strided(sizes, strides);
  }

  Ints regrouped(int64_t count) {
    Ints sizes;
    while (count > 1) {
      const int64_t size = std::gcd(count, pick(1, 12));
      sizes.push_back(size);
      count /= size;
    }
    return sizes;
  }

  static void check_view(const char* name, const at::Tensor& x, const std::vector<Value>& rest) {
    std::vector<Type> types = {vm::type_of(x)};
    std::vector<IValue> stack = {x};
    for (const Value& value : rest) {
      types.push_back(Type::of(value));
      stack.push_back(vm::to_runtime(value));
    }
    const std::vector<View> views = infer_views(*primitive(name), types).value();
    const IValue result =
        vm::AtenCall(*primitive(name == std::string("view") ? "reshape" : name))(stack);
    const std::vector<IValue> real =
        result.isTuple() ? vm::unpack_tuple(result) : std::vector{result};
    ASSERT_EQ(views.size(), real.size());
    for (size_t i = 0; i < views.size(); ++i) {
      const at::Tensor& want = real[i].toTensor();
      SCOPED_TRACE(name + Type::tuple(types).str() + Value(rest).str());
      EXPECT_EQ(views[i].type.sizes, shape_of(want.sizes()));
      if (want.numel() == 0) continue;
      EXPECT_TRUE(views[i].type.same_layout(*vm::type_of(want).tensor()));
      EXPECT_EQ(views[i].offset, want.is_alias_of(x) ? want.storage_offset() : kUnknown);
    }
  }

 private:
  std::mt19937 random_{1};  // NOLINT(*-random-generator-seed, cert-*): tests repeat
};

TEST_F(Shapes, ViewsLieWhereAtenPutsThem) {
  for (int trial = 0; trial < 300; ++trial) {
    const at::Tensor x = some_tensor(some_sizes());
    const int64_t dim = pick(-x.dim(), x.dim() - 1);
    Ints wider = x.sizes().vec();
    std::ranges::replace(wider, 1, 3);
    wider.insert(wider.begin(), 2);
    check_view("view", x, {regrouped(x.numel())});
    check_view("permute", x, {some_order(x.dim())});
    check_view("transpose.int", x, {dim, 0});
    check_view("unsqueeze", x, {dim});
    check_view("squeeze", x, {});
    check_view("squeeze.dim", x, {dim});
    check_view("expand", x, {wider, false});
    check_view("select.int", x, {dim, pick(-x.size(dim), x.size(dim) - 1)});
    check_view("slice.Tensor", x, {dim, pick(-5, 5), pick(-5, 5), pick(1, 3)});
    check_view("split.Tensor", x, {pick(1, 3), dim});
    check_view("unbind.int", x, {dim});
  }
}

TEST_F(Shapes, ACopyIsLikeItsSourceUnlessAnOptionSaysOtherwise) {
  const Type image = vm::type_of(sample({2, 3, 4, 5}));
  const auto cloned = [](const Type& self, const Value& format) {
    return infer_shape(*primitive("clone"), std::vector{self, Type::of(format)});
  };
  EXPECT_EQ(cloned(image, None{}), image);
  EXPECT_FALSE(cloned(image, static_cast<int64_t>(c10::MemoryFormat::ChannelsLast)));
  EXPECT_FALSE(cloned(vm::type_of(sample({2, 3}).t()), None{}));
  EXPECT_FALSE(
      infer_shape(*primitive("cumsum"), std::vector{image, Type::of(0), Type::of(DType::Float)}));
}

TEST_F(Shapes, ElementwiseResultsHaveAtensLayout) {
  for (int trial = 0; trial < 1000; ++trial) {
    const Ints sizes = some_sizes();
    Ints smaller(sizes.begin() + pick(0, std::ssize(sizes)), sizes.end());
    for (int64_t& size : smaller) size = pick(0, 2) == 0 ? 1 : size;
    at::Tensor a = some_tensor(sizes);
    at::Tensor b = some_tensor(smaller);
    if (pick(0, 1) == 0) std::swap(a, b);
    if (pick(0, 2) == 0) a = a.to(at::kFloat);
    const std::vector<Type> types = {vm::type_of(a), vm::type_of(b)};
    const Type got = infer_pointwise(*primitive("mul"), types).value();
    EXPECT_TRUE(got.tensor()->same_layout(*vm::type_of(a.mul(b)).tensor()))
        << Type::tuple(types).str() << " gave " << got.str() << ", not "
        << vm::type_of(a.mul(b)).str();
  }
}

}  // namespace
}  // namespace anf::testing
