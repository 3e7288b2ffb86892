#include "python/listing.h"

#include <algorithm>

#include "ops/infer.h"

namespace anf::python {
namespace {

class Lister {
 public:
  explicit Lister(Graph* root) : manager_(root) {}

  py::list graphs() {
    py::list listed;
    for (const Graph* graph : manager_.graphs()) {
      places_.clear();
      for (const Node* parameter : graph->parameters) places_.emplace(parameter, places_.size());
      py::list calls;
      for (const Node* call : manager_.calls(graph)) {
        calls.append(describe(call));
        places_.emplace(call, places_.size());
      }
      listed.append(py::make_tuple(calls, operand(graph->output)));
    }
    return listed;
  }

 private:
  py::tuple describe(const Node* call) const {
    py::list operands;
    for (const Node* argument : arguments_of(call)) operands.append(operand(argument));
    const TensorType* type = call->type.tensor();
    return py::make_tuple(call->primitive()->name, operands,
                          type ? from_value(type->dtype) : py::none(), call->origin.str());
  }

  py::tuple operand(const Node* node) const {
    return node->is_constant() ? constant(node->value)
                               : py::tuple(py::make_tuple("value", places_.at(node)));
  }

  py::tuple constant(const Value& value) const {
    if (const auto* graph = value.as<Graph*>()) {
      const std::vector<Graph*>& all = manager_.graphs();
      return py::make_tuple("graph", std::ranges::find(all, *graph) - all.begin());
    }
    if (const auto* size = value.as<Size>()) return py::make_tuple("size", size->str());
    if (!value.tuple()) return py::make_tuple("constant", from_value(value));
    py::list elements;
    for (const Value& element : *value.tuple()) elements.append(constant(element));
    return py::make_tuple("tuple", elements);
  }

  Manager manager_;
  std::unordered_map<const Node*, size_t> places_;
};

// Each symbol stands alone somewhere among the parameters' types.
py::dict symbol_sources(const Graph* root) {
  py::dict sources;
  for (size_t i = 0; i < root->parameters.size(); ++i) {
    const auto note = [&](const Size& size, const char* method, int64_t dim) {
      if (size.symbol()) sources.attr("setdefault")(size.str(), py::make_tuple(i, method, dim));
    };
    const Type& type = root->parameters[i]->type;
    note(type.size(), "", 0);
    const TensorType* tensor = type.tensor();
    for (int64_t d = 0; tensor && d < tensor->rank(); ++d) {
      note(tensor->sizes[d], "size", d);
      if (tensor->strides) note((*tensor->strides)[d], "stride", d);
    }
  }
  return sources;
}

}  // namespace

py::object to_listing(const Expanded& program) {
  py::list written;
  for (const WrittenInput& input : program.written) written.append(input.position);
  return py::make_tuple(Lister(program.graph).graphs(), symbol_sources(program.graph), written);
}

}  // namespace anf::python
