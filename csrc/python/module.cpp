// torch_anf._C
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "autograd/budgeted_call.h"
#include "kernels/cpu/routines.h"
#include "kernels/ir/llvm.h"
#include "ops/number.h"
#include "opt/passes.h"
#include "pipeline/explanation.h"
#include "python/cuda.h"
#include "python/generic.h"
#include "python/listing.h"
#include "python/python_host.h"
#include "python/reader.h"
#include "python/recording.h"
#include "python/tape.h"
#include "python/training.h"
#include "runtime/memory.h"

namespace anf::python {
namespace {

std::vector<Varying> to_varying(const py::sequence& specs) {
  std::vector<Varying> varying;
  for (const py::handle spec : specs) {
    const auto [position, type, gaps_vary] = spec.cast<std::tuple<size_t, py::object, bool>>();
    varying.push_back({position, to_type(type), gaps_vary});
  }
  return varying;
}

class PythonFunction {
 public:
  PythonFunction(const GraphRecorder& graph, py::object host, const py::sequence& constants,
                 const py::sequence& varying, std::vector<std::optional<bool>> requires_grad,
                 py::object on_plan, int64_t loop_memory)
      : host_(std::make_shared<PythonHost>(std::move(host), std::move(on_plan))),
        function_(graph.module(), graph.finished(), host_,
                  {to_varying(varying), std::move(requires_grad), loop_memory}) {
    for (const py::handle constant : constants) constants_.push_back(to_runtime(constant));
  }

  py::object call(const py::args& objects) const {
    std::vector<IValue> values;
    std::shared_ptr<const Compiled> compiled;
    try {
      // Dropping the last C++ reference to a tensor that Python holds takes the GIL. These are
      // dropped while we have it.
      const std::vector<IValue> held = values = arguments(objects);
      const torch::PyWarningHandler warnings;
      const py::gil_scoped_release released;
      compiled = function_.compiled_for(values);
      std::optional<std::vector<IValue>> results;
      const bool has_budget = compiled->plan.list_budget != vm::ListBudget::kUnlimited;
      if (has_budget) results = call_within_budget(compiled, values);
      if (has_budget && !results) {
        function_.note_over_budget();
        compiled = nullptr;
        compiled = function_.compiled_for(values);
      }
      values = results ? std::move(*results) : anf::call(compiled, std::move(values));
    } catch (const Unsupported& refusal) {
      if (compiled) throw;  // It has begun to run.
      return fall_back(refusal, objects);
    }
    py::tuple results(values.size());
    for (size_t i = 0; i < values.size(); ++i) results[i] = from_runtime(std::move(values[i]));
    return results;
  }

  py::object explain(const py::args& objects) const {
    using namespace py::literals;
    try {
      const Explanation found(function_.graph(), *function_.compiled_for(arguments(objects)));
      return py::dict("texts"_a = found.texts, "drawings"_a = found.drawings,
                      "counts"_a = found.counts);
    } catch (const Unsupported& refusal) {
      return fall_back(refusal, objects);
    }
  }

 private:
  py::object fall_back(const Unsupported& refusal, const py::args& objects) const {
    const Origin& origin = refusal.origin;
    return host_->object().attr("fall_back")(refusal.reason, origin.file ? *origin.file : "",
                                             origin.line, objects);
  }

  std::vector<IValue> arguments(const py::args& objects) const {
    std::vector<IValue> values;
    values.reserve(objects.size() + constants_.size());
    for (const py::handle object : objects) values.push_back(to_argument(object));
    values.insert(values.end(), constants_.begin(), constants_.end());
    return values;
  }

  std::shared_ptr<PythonHost> host_;
  Function function_;
  std::vector<IValue> constants_;
};

py::object expand(const GraphRecorder& graph, py::object host, const py::sequence& varying,
                  const py::sequence& examples) {
  const auto python_host = std::make_shared<PythonHost>(std::move(host));
  try {
    std::vector<IValue> arguments;
    for (const py::handle example : examples) arguments.push_back(to_runtime(example));
    const Guards guards(graph.finished(), to_varying(varying));
    const Signature signature = guards.signature(arguments, Guards::Sizes::Symbolic);
    return to_listing(Expanded(graph.finished(), signature, python_host));
  } catch (const Unsupported& refusal) {
    const Origin& origin = refusal.origin;
    return python_host->object().attr("fall_back")(refusal.reason, origin.file ? *origin.file : "",
                                                   origin.line, examples);
  }
}

// The module keeps these alive.
py::handle exit_class;
py::handle number_limit_class;

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    std::rethrow_exception(thrown);
  } catch (const vm::Exit& exit) {
    py::set_error(exit_class, py::make_tuple(exit.number, from_runtime(exit.values)));
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const vm::RecursionError& error) {
    PyErr_SetString(PyExc_RecursionError, error.what());
  } catch (const NumberLimit& error) {
    py::set_error(number_limit_class, error.what());
  } catch (const ZeroDivisionError& error) {
    PyErr_SetString(PyExc_ZeroDivisionError, error.what());
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(thrown);
  } catch (const python_error&) {
    torch::translate_exception_to_python(thrown);
  }
}

}  // namespace
}  // namespace anf::python

PYBIND11_MODULE(_C, module) {
  using namespace anf::python;
  py::register_local_exception_translator(translate);
  exit_class = py::exception<anf::vm::Exit>(module, "Exit");
  number_limit_class = py::exception<anf::NumberLimit>(module, "NumberLimit", PyExc_OverflowError);
  bind_cuda(module);
  bind_generic(module);
  bind_reader(module);
  bind_recording(module);
  bind_sizes(module);
  bind_tape(module);
  bind_training(module);
  module.def("expand", expand);
  module.def("free_spare_memory", anf::vm::free_spare_memory);
  module.def("kernel_text",
             [](const std::string& text) { return print(anf::kernels::ir::parse(text)); });
  module.def("kernel_to_llvm", [](const std::string& text) {
    const anf::kernels::ir::Function function = anf::kernels::ir::parse(text);
    return to_llvm(std::array{&function}, anf::kernels::cpu::routines().library);
  });
  module.def("set_verifying", [](bool is_on) { anf::is_verifying = is_on; });
  module.def("set_optimizing", [](bool is_on) { anf::is_optimizing = is_on; });
  py::enum_<anf::taylor::Policy>(module, "TaylorPolicy")
      .value("BY_WORK", anf::taylor::Policy::ByWork)
      .value("ALWAYS", anf::taylor::Policy::Always)
      .value("NEVER", anf::taylor::Policy::Never);
  module.def("set_taylor_policy",
             [](anf::taylor::Policy policy) { return anf::taylor::policy.exchange(policy); });
  py::class_<PythonFunction>(module, "Function", py::dynamic_attr())
      .def(py::init<const GraphRecorder&, py::object, const py::sequence&, const py::sequence&,
                    std::vector<std::optional<bool>>, py::object, int64_t>(),
           py::arg("graph"), py::kw_only(), py::arg("host"), py::arg("constants") = py::tuple(),
           py::arg("varying") = py::tuple(), py::arg("requires_grad") = py::tuple(),
           py::arg("on_plan") = py::none(),
           py::arg("loop_memory") = anf::vm::ListBudget::kUnlimited)
      .def("__call__", &PythonFunction::call)
      .def("explain", &PythonFunction::explain);
}
