// Regions against ATen: layouts, sums, aliasing and threads.
#include "kernels_support.h"

namespace anf::kernels::testing {
namespace {

using KernelRegion = KernelTest;

// A random region, with its operands and ATen's value of each step. The steps are exactly rounded,
// so everything but a sum must match to the bit.
class Case {
 public:
  Case(Random& random, const Sizes& shape) : random_(random) {
    region_.compute = random.real();
    region_.shape = shape;
    for (int i = random.below(4); i >= 0; --i) add_input();
    for (int i = random.below(14); i > 0; --i) add_step();
    for (int i = random.below(4); i >= 0; --i) add_output();
  }

  void check(int threads) const {
    run(*cpu::prepare(region_), operands_, threads);
    for (size_t i = 0; i < region_.outputs.size(); ++i) {
      const Output& output = region_.outputs[i];
      const at::Tensor& actual = operands_[region_.inputs.size() + i];
      const at::Tensor terms = values_[output.step].to(at::kDouble).mul(output.scale);
      const at::Tensor expected = terms.sum_to_size(actual.sizes()).to(actual.scalar_type());
      const bool is_single = region_.compute == Element::F32 || actual.scalar_type() == at::kFloat;
      const double error = actual.numel() == terms.numel() ? 0 : is_single ? 5e-7 : 1e-13;
      ASSERT_TRUE(is_close(actual, expected, terms.abs().sum_to_size(actual.sizes()).mul(error)))
          << "output " << i << " of " << terms.sizes();
    }
  }

 private:
  Sizes reduced_shape() {
    Sizes shape = region_.shape;
    const int odds = random_.pick({1, 2, 2, 1000, 1000});
    for (int64_t& size : shape) size = random_.one_in(odds) ? 1 : size;
    return shape;
  }

  Element element() {
    if (!random_.one_in(5)) return region_.compute;
    return random_.pick({Element::F32, Element::F64, Element::Bool});
  }

  [[nodiscard]] Access access(const at::Tensor& tensor, Element element) const {
    return {element, tensor.expand(region_.shape).strides().vec()};
  }

  void add(Step step, const at::Tensor& value) {
    region_.steps.push_back(step);
    values_.push_back(value.to(dtype_of(region_.compute)).expand(region_.shape));
  }

  void add_input() {
    const Element stored = element();
    operands_.push_back(random_.strided_tensor(reduced_shape(), stored));
    add({Math::Load, {static_cast<int>(region_.inputs.size())}}, operands_.back().clone());
    region_.inputs.push_back(access(operands_.back(), stored));
    unshared_.push_back(true);
  }

  int some_step() {
    const auto count = static_cast<int>(values_.size());
    return random_.one_in(3) ? count - 1 : random_.below(count);
  }

  void add_step() {
    const std::array<int, 3> at{some_step(), some_step(), some_step()};
    const at::Tensor a = values_[at[0]];
    const at::Tensor b = values_[at[1]];
    const double constant = random_.uniform();
    switch (random_.below(11)) {
      case 0:
        return add({Math::Constant, {}, constant}, a.new_full({}, constant));
      case 1:
        return add({Math::Neg, at}, a.neg());
      case 2:
        return add({Math::Maximum, at}, a.maximum(b));
      case 3:
        return add({Math::Less, at}, a.lt(b));
      case 4:
        return add({Math::Where, at}, b.where(a.ne(0), values_[at[2]]));
      case 5:
      case 6:
        return add({Math::Sub, at}, a.sub(b));
      case 7:
      case 8:
        return add({Math::Mul, at}, a.mul(b));
      default:
        return add({Math::Add, at}, a.add(b));
    }
  }

  void add_output() {
    Output output{some_step(), {}, random_.one_in(5) ? 0.25 : 1};
    const int input = random_.below(std::ssize(region_.inputs));
    if (random_.one_in(3) && unshared_[input] && region_.inputs[input].element != Element::Bool) {
      unshared_[input] = false;
      output.access = region_.inputs[input];
      operands_.push_back(operands_[input]);
    } else {
      const Element stored = element();
      const Sizes shape = stored == Element::Bool ? region_.shape : reduced_shape();
      operands_.push_back(random_.strided_tensor(shape, stored));
      output.access = access(operands_.back(), stored);
    }
    region_.outputs.push_back(output);
  }

  Random& random_;
  Region region_;
  std::vector<at::Tensor> operands_, values_;
  std::vector<bool> unshared_;
};

Sizes random_shape(Random& random, int64_t least, int64_t most) {
  while (true) {
    Sizes shape(random.below(5));
    for (int64_t& size : shape) {
      size = random.pick({1, 2, 3, 4, 5, 8, 10, 16, 32, 37, 64, 300, 512, 513, 1024, 9001});
    }
    const int64_t count = c10::multiply_integers(shape);
    if (least <= count && count <= most) return shape;
  }
}

void check_random_regions(int cases, int64_t least, int64_t most, int threads) {
  for (int seed = 0; seed < cases && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Case(random, random_shape(random, least, most)).check(1 + seed % threads);
  }
}

TEST_F(KernelRegion, SmallRegionsMatchATen) { check_random_regions(1000, 1, 600, 1); }

TEST_F(KernelRegion, TiledRegionsMatchATen) { check_random_regions(600, 500, 20'000, 1); }

TEST_F(KernelRegion, ThreadedRegionsMatchATen) { check_random_regions(60, 60'000, 200'000, 3); }

// These have prefetches, or accumulators so large that the loops are reordered.
TEST_F(KernelRegion, LargeRegionsMatchATen) {
  int seed = 0;
  for (const Sizes& shape :
       {Sizes{3, 9001}, Sizes{2, 3, 9001}, Sizes{2, 9001, 3}, Sizes{3, 5, 2100}}) {
    for (int i = 0; i < 20; ++i) {
      Random random(++seed);
      Case(random, shape).check(1 + seed % 3);
    }
  }
  Random random(seed);
  Case(random, {1100, 1024}).check(2);
}

TEST_F(KernelRegion, LongSumsStayAccurateAndRepeatable) {
  for (const int64_t columns : {1, 2, 32, 1000}) {
    const int64_t rows = 4'000'000 / columns;
    const Region region{Element::F32,
                        {rows, columns},
                        {{Element::F32, {columns, 1}}},
                        {{Math::Load}},
                        {{0, {Element::F32, {0, 1}}}}};
    const at::Tensor x = at::empty({rows, columns}, at::kFloat).fill_(0.1);
    const at::Tensor first = x.new_empty({columns});
    const at::Tensor second = x.new_empty({columns});
    run(*cpu::prepare(region), {x, first}, 3);
    run(*cpu::prepare(region), {x, second}, 3);
    const double exact = static_cast<double>(rows) * 0.1F;
    EXPECT_TRUE(is_close(first, tensor_of({exact}, Element::F64).expand(columns), 4e-7 * exact));
    EXPECT_TRUE(first.equal(second));
  }
}

TEST_F(KernelRegion, ManyOperandsAndLiveValuesFit) {
  constexpr int kInputs = 100;
  Random random(0);
  Region region{Element::F32, {301}};
  std::vector<at::Tensor> operands;
  for (int i = 0; i < kInputs; ++i) {
    operands.push_back(random.tensor({301}, Element::F32));
    region.inputs.push_back({Element::F32, {1}});
    region.steps.push_back({Math::Load, {i}});
  }
  at::Tensor expected = operands.back();
  for (int i = 0; i < kInputs - 1; ++i) {
    region.steps.push_back({Math::Add, {kInputs - 1 + i, i}});
    expected = expected.add(operands[i]);
  }
  region.outputs.push_back({2 * kInputs - 2, {Element::F32, {1}}});
  operands.push_back(expected.new_empty({301}));
  run(*cpu::prepare(region), operands);
  EXPECT_TRUE(operands.back().equal(expected));
}

}  // namespace
}  // namespace anf::kernels::testing
