#include "python/tape.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "autograd/tape/backward.h"
#include "autograd/tape/listen.h"
#include "python/python_host.h"
#include "transforms/rules/registry.h"

namespace anf::python {
namespace {

using tape::variable_list;

tape::edge_list edges_of(const variable_list& tensors) {
  tape::edge_list edges;
  edges.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors)
    edges.push_back(torch::autograd::impl::gradient_edge(tensor));
  return edges;
}

struct TapeHandle {
  std::shared_ptr<tape::Tape> tape;
  variable_list sources;
};

// It takes the outputs' edges at once, since a later write would change them.
class Pullback {
 public:
  Pullback(TapeHandle handle, variable_list outputs, size_t first, size_t end)
      : handle_(std::move(handle)),
        outputs_(std::move(outputs)),
        roots_(edges_of(outputs_)),
        wanted_(handle_.sources.size()) {
    for (size_t i = first; i < end; ++i) wanted_.at(i) = true;
  }

  variable_list call(const std::optional<variable_list>& sens, const py::handle& report) const {
    const torch::PyWarningHandler warnings;
    const py::gil_scoped_release released;
    variable_list douts;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const at::Tensor& output = outputs_[i];
      douts.push_back(sens ? fitted(sens->at(i), output)
                           : at::ones(output.sizes(), output.options()));
    }
    variable_list found =
        tape::backward(*handle_.tape, roots_, std::move(douts), wanted_, [&](const auto& name) {
          const py::gil_scoped_acquire gil;
          report(name);
        });
    variable_list gradients;
    for (size_t i = 0; i < found.size(); ++i) {
      if (!wanted_[i]) continue;
      gradients.push_back(found[i].defined() ? std::move(found[i])
                                             : at::zeros_like(handle_.sources[i]));
    }
    return gradients;
  }

 private:
  static at::Tensor fitted(const at::Tensor& sens, const at::Tensor& output) {
    TORCH_CHECK_VALUE(sens.sizes() == output.sizes(), "a sensitivity of shape ", sens.sizes(),
                      " was given for an output of shape ", output.sizes());
    TORCH_CHECK_TYPE(sens.is_complex() == output.is_complex(), "a sensitivity of type ",
                     sens.scalar_type(), " was given for an output of type ", output.scalar_type());
    return sens.to(output.device(), output.scalar_type());
  }

  TapeHandle handle_;
  variable_list outputs_;
  tape::edge_list roots_;
  std::vector<bool> wanted_;
};

}  // namespace

void bind_tape(py::module_& module) {
  py::class_<tape::Caches, std::shared_ptr<tape::Caches>>(module, "TapeCaches")
      .def(py::init([](py::object host) {
        return std::make_shared<tape::Caches>(std::make_shared<PythonHost>(std::move(host)));
      }))
      .def_property_readonly("compilations",
                             [](const tape::Caches& caches) { return caches.compilations.load(); });
  py::class_<Pullback>(module, "Pullback").def("__call__", &Pullback::call);
  py::class_<TapeHandle>(module, "Tape")
      .def(py::init([](std::shared_ptr<tape::Caches> caches, variable_list sources) {
        auto opened = std::make_shared<tape::Tape>(std::move(caches), edges_of(sources));
        tape::open(opened);
        return TapeHandle{std::move(opened), std::move(sources)};
      }))
      .def("close", [](const TapeHandle& handle) { tape::close(handle.tape); })
      .def("pullback", [](const TapeHandle& handle, variable_list outputs, size_t first,
                          size_t end) { return Pullback(handle, std::move(outputs), first, end); });
  module.def("operators_with_rules", [] { return Registry::instance().differentiable(); });
}

}  // namespace anf::python
