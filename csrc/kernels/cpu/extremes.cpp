#include "kernels/cpu/cpu.h"
#include "kernels/cpu/routines.h"

namespace anf::kernels::cpu {
namespace {

class ExtremesKernel final : public Kernel {
 public:
  explicit ExtremesKernel(const Extremes& work)
      : work_(work), routine_(routines().extremes(work.element, work.is_largest)) {}

  void run(void* const* pointers) const override { routine_(work_, pointers); }

 private:
  Extremes work_;
  ExtremesRoutine routine_;
};

}  // namespace

std::unique_ptr<const Kernel> prepare(const Extremes& extremes) {
  return std::make_unique<ExtremesKernel>(extremes);
}

}  // namespace anf::kernels::cpu
