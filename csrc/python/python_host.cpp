#include "python/python_host.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pybind11/stl.h>

#include "runtime/values.h"

namespace anf::python {
namespace {

c10::IValue detached(const c10::IValue& value) {
  if (value.isTensor()) return vm::is_zero(value) ? value : value.toTensor().variable_data();
  if (!value.isTuple()) return value;
  std::vector<c10::IValue> elements;
  for (const c10::IValue& element : value.toTupleRef().elements())
    elements.push_back(detached(element));
  return c10::ivalue::Tuple::create(std::move(elements));
}

// A gradient that Python gives as None is a zero.
c10::IValue to_gradients(py::handle object) {
  if (object.is_none()) return vm::zero();
  if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr()))
    return detached(to_runtime(object));
  std::vector<c10::IValue> elements;
  for (const py::handle element : object) elements.push_back(to_gradients(element));
  return c10::ivalue::Tuple::create(std::move(elements));
}

class PythonCallback : public Callback {
 public:
  PythonCallback(py::object function, std::string name)
      : function_(std::move(function)), name_(std::move(name)) {}

  std::string name() const override { return name_; }

  c10::IValue call(const std::vector<c10::IValue>& arguments) const override {
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard with_autograd(
        keys.included_, keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    const py::gil_scoped_acquire gil;
    py::list objects;
    for (const c10::IValue& argument : arguments) objects.append(from_runtime(detached(argument)));
    return to_gradients(function_.get()(*objects));
  }

  std::shared_ptr<const Callback> vjp(const std::vector<bool>& needs) const override {
    const py::gil_scoped_acquire gil;
    return std::make_shared<PythonCallback>(function_.get().attr("vjp")(needs), "vjp_" + name_);
  }

 private:
  Held function_;
  std::string name_;
};

class PythonMachineCode : public MachineCode {
 public:
  explicit PythonMachineCode(const py::object& code)
      : code_(code), address_(code.attr("address").cast<uintptr_t>()) {}

  const uintptr_t* addresses() const override { return std::bit_cast<const uintptr_t*>(address_); }

 private:
  Held code_;
  uintptr_t address_;
};

}  // namespace

Held::~Held() {
  PyObject* object = object_.release().ptr();
  if (!Py_IsInitialized()) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  Py_XDECREF(object);
  PyGILState_Release(state);
}

std::shared_ptr<const Callback> PythonHost::native(const Primitive& primitive,
                                                   const Origin& origin) {
  const py::gil_scoped_acquire gil;
  return std::make_shared<PythonCallback>(
      object().attr("native")(primitive.name, origin.file ? *origin.file : "", origin.line),
      primitive.name);
}

int PythonHost::vector_bytes() {
  const py::gil_scoped_acquire gil;
  return object().attr("vector_bytes")().cast<int>();
}

std::shared_ptr<const MachineCode> PythonHost::compile(const std::string& llvm_ir) {
  const py::gil_scoped_acquire gil;
  const py::object code = object().attr("compile")(llvm_ir);
  return code.is_none() ? nullptr : std::make_shared<PythonMachineCode>(code);
}

void PythonHost::poll() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void PythonHost::planned(const std::string& name, const std::string& change, double seconds) {
  const py::gil_scoped_acquire gil;
  if (!on_plan_.get().is_none()) on_plan_.get()(name, change, seconds);
}

Type PythonHost::ask(const Primitive& primitive, std::span<const Type> operands) {
  const py::gil_scoped_acquire gil;
  try {
    py::list arguments;
    for (const Type& operand : operands) arguments.append(from_type(operand));
    return to_type(object().attr("infer")(primitive.name, arguments));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;  // Such as Ctrl-C.
    return Kind::Any;
  } catch (const Unsupported&) {
    return Kind::Any;
  }
}

}  // namespace anf::python
