#include "python/generic.h"

#include <pybind11/stl.h>

#include "composite/map_trees.h"
#include "composite/overloads.h"

namespace anf::python {
namespace {

namespace py = pybind11;

struct Classes {
  using Class = py::object;

  static bool within(const std::vector<Class>& narrow, const std::vector<Class>& wide) {
    return std::ranges::equal(narrow, wide, [](const Class& a, const Class& b) {
      const int answer = PyObject_IsSubclass(a.ptr(), b.ptr());
      if (answer < 0) throw py::error_already_set();
      return answer == 1;
    });
  }
  static std::string name(const Class& type) { return py::str(type.attr("__name__")); }
};

struct Containers {
  using Tree = py::object;

  py::object function;

  static Origin origin() { return {}; }
  static bool is_branch(const Tree& x) {
    return PyTuple_Check(x.ptr()) || PyList_Check(x.ptr()) || PyDict_Check(x.ptr());
  }
  static bool matches(const Tree& model, const Tree& x) {
    if (!py::type::handle_of(model).is(py::type::handle_of(x)) || py::len(model) != py::len(x))
      return false;
    return !PyDict_Check(x.ptr()) || model.attr("keys")().equal(x.attr("keys")());
  }
  static std::string describe(const Tree& x) {
    const std::string kind = "a " + Classes::name(py::type::of(x));
    if (PyDict_Check(x.ptr())) return kind + " with the keys " + std::string(py::str(py::list(x)));
    return is_branch(x) ? kind + " of " + std::to_string(py::len(x)) : kind;
  }
  static py::list keys(const Tree& x) {
    return PyDict_Check(x.ptr()) ? x : py::module_::import("builtins").attr("range")(py::len(x));
  }
  static Tree child(const Tree& x, py::handle key) { return x[key]; }
  static Tree rebuild(const Tree& model, const std::vector<Tree>& children) {
    const py::object type = py::type::of(model);
    if (PyDict_Check(model.ptr()))
      return type(py::module_::import("builtins").attr("zip")(model, children));
    return py::hasattr(type, "_make") ? type.attr("_make")(children) : type(children);
  }
  Tree apply(const std::vector<Tree>& leaves) const { return function(*py::cast(leaves)); }
};

}  // namespace

void bind_generic(py::module_& module) {
  using Table = Overloads<Classes, size_t>;
  py::class_<Table>(module, "Overloads")
      .def(py::init<std::string>())
      .def("add", &Table::add)
      .def("choose",
           [](const Table& table, const Table::Signature& given) { return table.choose(given); });
  module.def("hyper_map", [](py::object function, const std::vector<py::object>& trees) {
    return map_trees(Containers{std::move(function)}, trees);
  });
}

}  // namespace anf::python
