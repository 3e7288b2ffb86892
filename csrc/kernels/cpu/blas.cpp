#include "kernels/cpu/blas.h"

#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace anf::kernels::cpu {
namespace {

class BlasKernel final : public Kernel {
 public:
  explicit BlasKernel(const Product& product) : product_(product) {}

  void run(void* const* pointers) const override {
    // The caller's modes (autograd, autocast, tracing) must not see ATen's inner calls.
    const c10::impl::ForceDispatchKeyGuard plain(
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    const Product& p = product_;
    const at::Tensor left = wrap(pointers[0], p.m, p.k, p.left);
    const at::Tensor right = wrap(pointers[1], p.k, p.n, p.right);
    at::Tensor out = wrap(pointers[3], p.m, p.n, {p.m * p.n, p.n, 1});
    if (!p.has_addend) {
      p.batch == 1 ? at::cpu::mm_out(out, left, right) : at::cpu::bmm_out(out, left, right);
      return;
    }
    const at::Tensor addend =
        pointers[2] == pointers[3] ? out : wrap(pointers[2], p.m, p.n, p.addend);
    p.batch == 1 ? at::cpu::addmm_out(out, addend, left, right)
                 : at::cpu::baddbmm_out(out, addend, left, right);
  }

 private:
  at::Tensor wrap(void* data, int64_t rows, int64_t columns,
                  const std::array<int64_t, 3>& strides) const {
    const std::array<int64_t, 3> sizes{product_.batch, rows, columns};
    const size_t first = product_.batch == 1 ? 1 : 0;
    return at::from_blob(data, at::IntArrayRef(sizes).slice(first),
                         at::IntArrayRef(strides).slice(first),
                         product_.element == Element::F32 ? at::kFloat : at::kDouble);
  }

  Product product_;
};

}  // namespace

std::unique_ptr<const Kernel> prepare_blas(const Product& product) {
  return std::make_unique<BlasKernel>(product);
}

}  // namespace anf::kernels::cpu
