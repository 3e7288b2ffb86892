#include "python/cuda.h"

#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pybind11/stl.h>

#include <set>

#include "kernels/cuda/nvrtc.h"
#include "lower/devices.h"
#include "python/convert.h"

namespace anf::python {
namespace {

std::set<std::string> cuda_sources(const py::function& action) {
  vm::CudaSources sources;
  action();
  return sources.files;
}

py::bytes compile_cuda(const std::string& source, int architecture) {
  static const kernels::cuda::Nvrtc nvrtc(kernels::cuda::open_nvrtc());
  std::string code;
  {
    const py::gil_scoped_release released;
    code = nvrtc.compile(source, architecture);
  }
  return code;
}

// Autograd asks even a fake tensor's device for its stream.
void allow_fake_cuda() {
  static const c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> guard;
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
    const c10::impl::DeviceGuardImplRegistrar registered(c10::kCUDA, &guard);
  }
}

py::object stand_in(py::handle spec) {
  const Type type = to_type(spec);
  const TensorType* given = type.tensor();
  if (!given || !given->strides) throw py::type_error("a stand-in needs a tensor's whole type");
  const c10::TensorOptions options = at::device(given->device).dtype(given->dtype);
  const auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, 0, c10::DataPtr(nullptr, given->device)), options.computeDispatchKey(),
      options.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(evaluate(given->sizes)),
                                                      c10::IntArrayRef(evaluate(*given->strides)));
  return from_runtime(tensor);
}

}  // namespace

void bind_cuda(py::module_& module) {
  module.def("cuda_sources", cuda_sources,
             "Calls a function, and gives the CUDA source of each program that it compiles.");
  module.def("compile_cuda", compile_cuda);
  module.def("allow_fake_cuda", allow_fake_cuda);
  module.def("stand_in", stand_in, "A tensor of this type with no memory, for Function.explain.");
}

}  // namespace anf::python
