#include "python/convert.h"

#include <pybind11/complex.h>
#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

#include "runtime/register.h"

namespace anf::python {
namespace {

template <typename T>
const T& unwrap(py::handle object) {
  return *reinterpret_cast<const T*>(object.ptr());
}

py::handle class_of(PyTypeObject& type) { return reinterpret_cast<PyObject*>(&type); }

const std::array<std::pair<Kind, py::handle>, 4>& number_classes() {
  static const std::array<std::pair<Kind, py::handle>, 4> classes = {
      {{Kind::Bool, class_of(PyBool_Type)},
       {Kind::Int, class_of(PyLong_Type)},
       {Kind::Float, class_of(PyFloat_Type)},
       {Kind::Complex, class_of(PyComplex_Type)}}};
  return classes;
}

}  // namespace

Size to_size(py::handle object) {
  if (!PyLong_Check(object.ptr())) return object.cast<Size>();
  const auto value = object.cast<int64_t>();
  return value < 0 ? kUnknown : value;
}

Shape to_shape(py::handle sizes) {
  Shape shape;
  for (const py::handle size : sizes) shape.push_back(to_size(size));
  return shape;
}

py::object from_size(const Size& size) {
  return size.is_symbolic() ? py::cast(size) : py::int_(size.constant().value_or(-1));
}

Value to_value(py::handle object) {
  PyObject* raw = object.ptr();
  if (object.is_none()) return None{};
  if (raw == Py_Ellipsis) return Zero{};
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyLong_Check(raw)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(raw, &overflow);
    if (overflow != 0) throw Unsupported("an int of more than 64 bits");
    return value;
  }
  if (PyFloat_Check(raw)) return PyFloat_AS_DOUBLE(raw);
  if (PyComplex_Check(raw)) return object.cast<std::complex<double>>();
  if (PyUnicode_Check(raw)) return object.cast<std::string>();
  if (THPDtype_Check(raw)) return unwrap<THPDtype>(object).scalar_type;
  if (THPDevice_Check(raw)) return unwrap<THPDevice>(object).device;
  if (THPLayout_Check(raw)) return static_cast<int>(unwrap<THPLayout>(object).layout);
  if (THPMemoryFormat_Check(raw))
    return static_cast<int>(unwrap<THPMemoryFormat>(object).memory_format);
  throw Unsupported(std::string("an argument of type ") + Py_TYPE(raw)->tp_name);
}

py::object from_value(const Value& value) {
  if (const auto* dtype = value.as<DType>()) {
    return py::reinterpret_borrow<py::object>(
        reinterpret_cast<PyObject*>(torch::getTHPDtype(*dtype)));
  }
  return from_runtime(vm::to_runtime(value));
}

Type to_type(py::handle spec) {
  if (PyList_Check(spec.ptr())) {
    std::vector<Type> elements;
    // A missing result of an operator is an undefined tensor, which is a zero.
    for (const py::handle element : spec)
      elements.push_back(element.is_none() ? Kind::Zero : to_type(element));
    return Type::tuple(std::move(elements));
  }
  for (auto [kind, type] : number_classes()) {
    if (spec.is(type)) return kind;
  }
  if (spec.is_none()) return Kind::Any;
  if (spec.ptr() == reinterpret_cast<PyObject*>(&PyList_Type)) return Kind::List;
  if (!PyTuple_Check(spec.ptr())) return Type::of_size(to_size(spec));
  const auto [dtype, device, sizes, strides] =
      spec.cast<std::tuple<py::object, py::object, py::object, py::object>>();
  TensorType tensor =
      TensorType::dense(dtype.cast<DType>(), device.cast<Device>(), to_shape(sizes));
  if (!strides.is_none() && tensor.has_sizes()) {
    const Shape given = to_shape(strides);
    if (std::ranges::none_of(given, &Size::is_unknown)) tensor.strides = given;
  }
  return tensor;
}

py::object from_type(const Type& type) {
  if (type.is(Kind::Tuple)) {
    py::list elements;
    for (const Type& element : type.elements()) elements.append(from_type(element));
    return elements;
  }
  if (const Value* value = type.constant()) return from_value(*value);
  if (type.size().is_symbolic()) return from_size(type.size());
  for (auto [kind, number_class] : number_classes()) {
    if (type.is(kind)) return py::reinterpret_borrow<py::object>(number_class);
  }
  const TensorType* tensor = type.tensor();
  if (!tensor) throw Unsupported("an operand of type " + type.str());
  const auto as_tuple = [](const Shape& shape) {
    py::list sizes;
    for (const Size& size : shape) sizes.append(from_size(size));
    return py::tuple(sizes);
  };
  return py::make_tuple(from_value(tensor->dtype), from_value(tensor->device),
                        as_tuple(tensor->sizes),
                        tensor->strides ? py::object(as_tuple(*tensor->strides)) : py::none());
}

void bind_sizes(py::module_& module) {
  py::class_<Size>(module, "Size")
      .def(py::init<int64_t>())
      .def_static(
          "symbol",
          [](int number, int64_t least, int64_t hint) {
            return Size(Symbol{
                number, least >= 2 ? Symbol::Range::AtLeastTwo : Symbol::Range::AtLeastZero, hint});
          })
      .def("is_at_least", [](const Size& size, int64_t least) { return size.is_at_least(least); })
      .def("add", [](const Size& a, const Size& b) { return a + b; })
      .def("multiply", [](const Size& a, const Size& b) { return a * b; })
      .def("floor_divide", floor_divide)
      .def("minimum", minimum)
      .def("maximum", maximum)
      .def(
          "__eq__", [](const Size& a, const Size& b) { return a == b; }, py::is_operator())
      .def("__hash__", &Size::hash)
      .def("__repr__", &Size::str);
}

c10::IValue to_runtime(py::handle object) {
  if (THPVariable_CheckExact(object.ptr())) return THPVariable_Unpack(object.ptr());
  if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr()))
    return vm::to_runtime(to_value(object));
  std::vector<c10::IValue> elements;
  for (const py::handle element : object) elements.push_back(to_runtime(element));
  return c10::ivalue::Tuple::create(std::move(elements));
}

c10::IValue to_argument(py::handle object) {
  if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr())) return to_runtime(object);
  auto list = c10::make_intrusive<vm::Holder>();
  list->values.reserve(Py_SIZE(object.ptr()));
  for (Py_ssize_t i = 0; i < Py_SIZE(object.ptr()); ++i) {
    PyObject* item = PySequence_Fast_GET_ITEM(object.ptr(), i);
    int is_other = PyLong_CheckExact(item) ? 0 : 1;
    const int64_t number = is_other ? 0 : PyLong_AsLongLongAndOverflow(item, &is_other);
    list->values.push_back(is_other ? vm::Register(to_runtime(item))
                                    : vm::Register::integer(number));
  }
  return c10::IValue::make_capsule(std::move(list));
}

py::object from_runtime(c10::IValue value) {
  if (value.isTensor())
    return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(value).toTensor()));
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isComplexDouble()) return py::cast(std::complex<double>(value.toComplexDouble()));
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return py::reinterpret_steal<py::object>(THPDevice_New(value.toDevice()));
  if (!value.isTuple() && !value.isCapsule()) return py::none();
  py::list elements;
  for (const c10::IValue& element :
       value.isTuple() ? vm::unpack_tuple(value) : vm::unpack_list(value)) {
    elements.append(from_runtime(element));
  }
  return elements;
}

}  // namespace anf::python
