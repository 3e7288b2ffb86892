// Times the prebuilt CPU kernels against ATen. Usage: kernels [threads [part of a name]]
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/_softmax_backward_data.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/rand.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string>

#include "kernels/cpu/cpu.h"

namespace anf::kernels {
namespace {

using at::Tensor;
using Sizes = std::vector<int64_t>;

std::string filter;

template <class F>
double nanoseconds(const F& f, int64_t calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 0; i < calls; ++i) f();
  const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
  return time.count() / static_cast<double>(calls);
}

// The two take turns, and the best round of each counts, so that other load matters little.
template <class Work>
void compare(const std::string& name, const Work& work, const std::vector<Tensor>& operands,
             const std::function<void()>& aten) {
  if (name.find(filter) == std::string::npos) return;
  const auto kernel = cpu::prepare(work);
  std::vector<void*> pointers;
  pointers.reserve(operands.size());
  for (const Tensor& t : operands) pointers.push_back(t.defined() ? t.data_ptr() : nullptr);
  const auto ours = [&] { kernel->run(pointers.data()); };
  double our_time = nanoseconds(ours, 1);
  double aten_time = nanoseconds(aten, 1);
  const auto calls = [](double time) { return 1 + static_cast<int64_t>(5e5 / time); };
  for (int round = 0; round < (aten_time > 2e7 ? 2 : 12); ++round) {
    our_time = std::min(our_time, nanoseconds(ours, calls(our_time)));
    aten_time = std::min(aten_time, nanoseconds(aten, calls(aten_time)));
  }
  std::printf("%-44s %12.0f %12.0f %8.2f\n", name.c_str(), our_time, aten_time,
              aten_time / our_time);
}

void product(int64_t batch, int64_t m, int64_t k, int64_t n) {
  const auto matrices = [&](int64_t rows, int64_t columns, char form) {
    return form == 'T' ? at::rand({batch, columns, rows}).mT() : at::rand({batch, rows, columns});
  };
  const auto strides = [](const Tensor& t) {
    return std::array{t.stride(0), t.stride(1), t.stride(2)};
  };
  for (const char* form : {"NN", "NT", "TN"}) {
    const std::string name = c10::str("product ", batch, " of ", m, "x", k, "x", n, " ", form);
    if (name.find(filter) == std::string::npos) continue;
    const Tensor a = matrices(m, k, form[0]);
    const Tensor b = matrices(k, n, form[1]);
    Tensor out = matrices(m, n, 'N');
    compare(name, Product{Element::F32, batch, m, n, k, strides(a), strides(b)}, {a, b, {}, out},
            [&, a0 = a[0], b0 = b[0], out0 = out[0]]() mutable {
              batch == 1 ? at::mm_out(out0, a0, b0) : at::bmm_out(out, a, b);
            });
  }
}

void products() {
  for (const auto& [m, k, n] : std::vector<std::array<int64_t, 3>>{
           {1, 64, 32},      {32, 32, 1},     {64, 1, 32},     {16, 32, 32},     {16, 32, 10},
           {8, 64, 256},     {8, 256, 64},    {1024, 2, 32},   {1024, 32, 2},    {1024, 32, 1},
           {1024, 32, 32},   {32, 1024, 32},  {512, 128, 512}, {128, 512, 512},  {1, 2048, 2048},
           {2048, 2048, 1},  {8, 2048, 2048}, {2048, 2048, 8}, {256, 768, 3072}, {1024, 1024, 1024},
           {256, 768, 50257}}) {
    product(1, m, k, n);
  }
  product(32, 64, 32, 64);
  product(1000, 3, 3, 3);
}

void rows(int64_t count, int64_t columns) {
  const Tensor x = at::rand({count, columns});
  const Tensor y = x.clone();
  const Tensor out = x.clone();
  const Tensor w = x[0].clone();
  const Tensor mean = at::rand({count, 1});
  const Tensor rstd = mean.clone();
  const auto time = [&](const char* name, RowMath math, const std::vector<Tensor>& operands,
                        const std::function<void()>& aten) {
    compare(c10::str("rows ", name, " ", x.sizes()), Rows{math, Element::F32, count, columns, 1e-5},
            operands, aten);
  };
  time("softmax", RowMath::Softmax, {x, out}, [&] { x.softmax(1); });
  time("log-softmax", RowMath::LogSoftmax, {x, out}, [&] { x.log_softmax(1); });
  time("softmax backward", RowMath::SoftmaxBackward, {x, y, out},
       [&] { at::_softmax_backward_data(x, y, 1, at::kFloat); });
  time("log-softmax backward", RowMath::LogSoftmaxBackward, {x, y, out},
       [&] { at::_log_softmax_backward_data(x, y, 1, at::kFloat); });
  time("layer norm", RowMath::LayerNorm, {x, w, w, out, mean, rstd},
       [&] { at::native_layer_norm(x, {columns}, w, w, 1e-5); });
  time("layer norm backward", RowMath::LayerNormBackward,
       {y, x, mean, rstd, w, out, w.clone(), w.clone()}, [&] {
         at::native_layer_norm_backward(y, x, {columns}, mean, rstd, w, w, {true, true, true});
       });
}

}  // namespace
}  // namespace anf::kernels

int main(int count, char** arguments) {
  const c10::InferenceMode no_autograd;
  if (count > 1) at::set_num_threads(std::stoi(arguments[1]));
  if (count > 2) anf::kernels::filter = arguments[2];
  std::printf("%-44s %12s %12s %8s\n", "", "ours, ns", "ATen, ns", "speedup");
  anf::kernels::products();
  anf::kernels::rows(16, 10);
  anf::kernels::rows(4096, 10);
  anf::kernels::rows(512, 128);
  anf::kernels::rows(256, 768);
  anf::kernels::rows(32, 50257);
}
