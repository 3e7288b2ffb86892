#include "python/training.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "autograd/freed.h"
#include "autograd/versions.h"

namespace anf::python {
namespace {

// Python's hooks are one hook to C++, which stays once they have all been removed.
bool has_live_hooks(size_t native_hooks, PyObject* python_hooks) {
  const bool has_table = python_hooks && PyDict_Check(python_hooks);
  return native_hooks > (has_table ? 1 : 0) || (has_table && PyDict_GET_SIZE(python_hooks) > 0);
}

const at::Tensor& checked_tensor(py::handle object) {
  TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), "expected a tensor");
  return THPVariable_Unpack(object.ptr());
}

// Whether the engine would do more for this leaf tensor than add to its .grad. DDP's hooks are on
// the leaf's node, where Python can't see them.
bool needs_engine(PyObject* leaf) {
  const at::Tensor& tensor = checked_tensor(leaf);
  const torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (!meta) return false;
  const auto* object = reinterpret_cast<const THPVariable*>(leaf);
  const NodePointer node = torch::autograd::impl::try_get_grad_accumulator(tensor);
  return has_live_hooks(meta->hooks_.size(), object->backward_hooks) ||
         has_live_hooks(meta->post_acc_grad_hooks_ ? 1 : 0, object->post_accumulate_grad_hooks) ||
         (node && !(node->pre_hooks().empty() && node->post_hooks().empty())) ||
         has_own_grad_dtype(*meta);
}

PyObject* needs_engine_method(PyObject*, PyObject* leaf) {
  HANDLE_TH_ERRORS
  return PyBool_FromLong(needs_engine(leaf) ? 1 : 0);
  END_HANDLE_TH_ERRORS
}

}  // namespace

void bind_training(py::module_& module) {
  // Every call asks this of every weight, and pybind11's dispatch costs more than the answer.
  static PyMethodDef method{"needs_engine", needs_engine_method, METH_O, nullptr};
  module.attr(method.ml_name) =
      py::reinterpret_steal<py::object>(PyCFunction_New(&method, nullptr));
  module.def("set_grads", [](const py::tuple& leaves, const py::tuple& grads) {
    TORCH_CHECK_VALUE(leaves.size() == grads.size(), "expected one grad for each leaf");
    for (size_t i = 0; i < leaves.size(); ++i) {
      const py::handle grad = grads[i];
      checked_tensor(leaves[i]).mutable_grad() =
          grad.is_none() ? at::Tensor() : checked_tensor(grad);
    }
  });
  module.def("with_freed_history", [](py::handle tensor, const py::tuple& objects) {
    c10::SmallVector<at::Tensor, 16> sources;
    for (const py::handle object : objects) sources.push_back(checked_tensor(object));
    return py::reinterpret_steal<py::object>(
        THPVariable_Wrap(with_freed_history(checked_tensor(tensor), sources)));
  });
}

}  // namespace anf::python
