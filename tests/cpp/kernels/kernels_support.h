// Random operands for the kernels' tests, and comparison with ATen's results.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/region.h"

namespace anf::kernels::testing {

using Sizes = std::vector<int64_t>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

inline at::ScalarType dtype_of(Element element) {
  if (element == Element::Bool) return at::kBool;
  return element == Element::F32 ? at::kFloat : at::kDouble;
}

inline double epsilon_of(Element element) { return element == Element::F32 ? 0x1p-23 : 0x1p-52; }

inline at::Tensor tensor_of(const std::vector<double>& values, Element element) {
  const at::Tensor tensor = at::empty({std::ssize(values)}, at::kDouble);
  std::ranges::copy(values, tensor.data_ptr<double>());
  return tensor.to(dtype_of(element));
}

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  int below(int64_t bound) { return static_cast<int>(engine_() % bound); }
  bool one_in(int n) { return below(n) == 0; }
  double uniform() { return std::ldexp(engine_() >> 11, -53); }
  Element real() { return one_in(3) ? Element::F64 : Element::F32; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

  // Contiguous, and one element past an aligned address.
  at::Tensor tensor(const Sizes& shape, Element element) {
    const int64_t count = c10::multiply_integers(shape);
    std::vector<double> values(std::min<int64_t>(count + 1, 1009));
    for (double& value : values) value = element == Element::Bool ? below(2) : 4 * uniform() - 2;
    const at::Tensor repeated = tensor_of(values, element).repeat(count / std::ssize(values) + 1);
    return repeated.narrow(0, 1, count).view(shape);
  }

  // Sometimes with its dimensions in another order, or with gaps.
  at::Tensor strided_tensor(const Sizes& shape, Element element) {
    Sizes order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (one_in(4)) std::ranges::shuffle(order, engine_);
    Sizes strides(shape.size());
    int64_t extent = one_in(10) ? 2 : 1;
    for (const int64_t d : order) {
      strides[d] = extent;
      extent *= shape[d] + (one_in(8) ? 1 : 0);
    }
    return tensor({extent}, element).as_strided(shape, strides);
  }

 private:
  std::mt19937_64 engine_;
};

// ATen's reference results take one thread, since threads are slow on a busy machine.
class KernelTest : public ::testing::Test {
 protected:
  void SetUp() override { at::set_num_threads(1); }
  void TearDown() override { at::set_num_threads(threads_before_); }

 private:
  int threads_before_ = at::get_num_threads();
};

// An undefined tensor stands for a null pointer.
inline void run(const Kernel& kernel, const std::vector<at::Tensor>& operands, int threads = 1) {
  std::vector<void*> pointers;
  pointers.reserve(operands.size());
  for (const at::Tensor& t : operands) pointers.push_back(t.defined() ? t.data_ptr() : nullptr);
  if (threads > 1) at::set_num_threads(threads);
  kernel.run(pointers.data());
  if (threads > 1) at::set_num_threads(1);
}

// NaN matches NaN. `bound` limits the absolute difference, and is broadcast.
inline ::testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                           const at::Tensor& bound) {
  const at::Tensor a = actual.to(at::kDouble);
  const at::Tensor e = expected.to(at::kDouble);
  const at::Tensor near = a.sub(e).abs().le(bound).logical_and(e.isfinite());
  const at::Tensor good = a.eq(e).logical_or(a.isnan().logical_and(e.isnan())).logical_or(near);
  if (good.all().item<bool>()) return ::testing::AssertionSuccess();
  const auto at = good.flatten().to(at::kByte).argmin().item<int64_t>();
  return ::testing::AssertionFailure()
         << "element " << at << " of " << a.sizes() << " is " << a.flatten()[at].item<double>()
         << ", not " << e.flatten()[at].item<double>();
}

inline ::testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                           double bound) {
  return is_close(actual, expected, tensor_of({bound}, Element::F64).squeeze());
}

}  // namespace anf::kernels::testing
