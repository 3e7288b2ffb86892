// The host, as a Python object. torch_anf/_C.pyi lists its methods.
#pragma once

#include "ops/host.h"
#include "python/convert.h"

namespace anf::python {

// A reference that any thread may drop, with or without the GIL.
class Held {
 public:
  explicit Held(py::object object) : object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held();

  const py::object& get() const { return object_; }

 private:
  py::object object_;
};

class PythonHost : public Host {
 public:
  explicit PythonHost(py::object host, py::object on_plan = py::none())
      : host_(std::move(host)), on_plan_(std::move(on_plan)) {}

  const py::object& object() const { return host_.get(); }
  std::shared_ptr<const Callback> native(const Primitive& primitive, const Origin& origin) override;
  int vector_bytes() override;
  bool runs_generated_code() override { return vector_bytes() > 0; }
  std::shared_ptr<const MachineCode> compile(const std::string& llvm_ir) override;
  void poll() override;
  void planned(const std::string& name, const std::string& change, double seconds) override;

 private:
  Type ask(const Primitive& primitive, std::span<const Type> operands) override;

  Held host_;
  Held on_plan_;
};

}  // namespace anf::python
