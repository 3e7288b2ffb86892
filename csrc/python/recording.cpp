#include "python/recording.h"

#include "ir/print.h"
#include "transforms/rules/registry.h"

namespace anf::python {
namespace {

struct Recorded {
  std::shared_ptr<Module> module = std::make_shared<Module>();
};

}  // namespace

GraphRecorder::GraphRecorder(std::shared_ptr<Module> module, const std::string& name)
    : module_(std::move(module)),
      graph_(module_->add_graph(name)),
      token_(module_->constant(Token{})) {}

void GraphRecorder::expect_open() const {
  if (graph_->output) throw Error("the graph " + graph_->name + " is already finished");
}

Graph* GraphRecorder::finished() const {
  if (!graph_->output) throw Error("the graph " + graph_->name + " is not finished");
  return graph_;
}

NodeHandle GraphRecorder::parameter(const std::string& name) {
  expect_open();
  return {module_, graph_->add_parameter(name)};
}

void GraphRecorder::locate(const std::string& file, int line) {
  origin_.file = file.empty() ? nullptr : Origin::intern(file);
  origin_.line = line;
}

void GraphRecorder::set_recompute(bool on) {
  if (on != recompute()) origin_.recompute = on ? ++regions_ : 0;
}

Node* GraphRecorder::operand(py::handle object) {
  if (py::isinstance<NodeHandle>(object)) {
    const auto& handle = object.cast<const NodeHandle&>();
    if (handle.module != module_) throw Error("an operand belongs to another program", origin_);
    return handle.node;
  }
  if (py::isinstance<GraphRecorder>(object)) {
    const auto& other = object.cast<const GraphRecorder&>();
    if (other.module_ != module_) throw Error("a graph belongs to another program", origin_);
    return module_->constant(other.graph_);  // Unfinished, in a recursion.
  }
  if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr()))
    return module_->constant(to_value(object));
  Nodes elements;
  for (const py::handle element : object) elements.push_back(operand(element));
  return Builder(graph_, origin_).tuple(std::move(elements));
}

NodeHandle GraphRecorder::call(const std::string& op, const py::sequence& arguments,
                               py::handle type) {
  expect_open();
  ++origin_.order;
  const Primitive* callee = primitive(op);
  Nodes operands;
  for (const py::handle argument : arguments) operands.push_back(operand(argument));
  const Builder builder(graph_, origin_);
  Node* node = builder.call(callee, std::move(operands), to_type(type));
  if (callee->has_effect && node->is_call()) {
    node->inputs.back() = token_;
    token_ = builder.call(Op::After, {token_, node});
  }
  return {module_, node};
}

void GraphRecorder::finish(const py::sequence& results, bool is_body) {
  expect_open();
  ++origin_.order;
  Node* tuple = operand(py::tuple(results));
  graph_->output = is_body || token_->is_constant()
                       ? tuple
                       : Builder(graph_, origin_).call(Op::After, {tuple, token_});
}

void bind_recording(py::module_& module) {
  py::class_<NodeHandle>(module, "Node");  // NOLINT(bugprone-unused-raii)
  py::class_<GraphRecorder>(module, "Graph")
      .def("parameter", &GraphRecorder::parameter)
      .def("locate", &GraphRecorder::locate)
      .def_property("recompute", &GraphRecorder::recompute, &GraphRecorder::set_recompute)
      .def("call", &GraphRecorder::call, py::arg("op"), py::arg("args"),
           py::arg("type") = py::none())
      .def_property("token", &GraphRecorder::token, &GraphRecorder::set_token)
      .def("finish", &GraphRecorder::finish, py::arg("results"), py::arg("is_body") = false)
      .def("__str__", [](const GraphRecorder& graph) { return print(graph.finished()); });
  py::class_<Recorded>(module, "Program")
      .def(py::init<>())
      .def("graph", [](const Recorded& program, const std::string& name) {
        return GraphRecorder(program.module, name);
      });
  module.def("has_rule", [](const std::string& op) {
    const Primitive* found = find_primitive(op);
    return found && Registry::instance().covers(*found);
  });
}

}  // namespace anf::python
