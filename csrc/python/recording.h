// The classes through which a front end builds graphs.
#pragma once

#include "python/convert.h"

namespace anf::python {

struct NodeHandle {
  std::shared_ptr<Module> module;
  Node* node;
};

// Takes calls in program order, and threads the token through those that have effects.
class GraphRecorder {
 public:
  GraphRecorder(std::shared_ptr<Module> module, const std::string& name);

  NodeHandle parameter(const std::string& name);
  void locate(const std::string& file, int line);
  bool recompute() const { return origin_.recompute != 0; }
  void set_recompute(bool on);
  NodeHandle call(const std::string& op, const py::sequence& arguments, py::handle type);
  // A body with effects takes the token as a parameter, and lists it among its results.
  NodeHandle token() const { return {module_, token_}; }
  void set_token(const NodeHandle& token) { token_ = token.node; }
  void finish(const py::sequence& results, bool is_body);

  const std::shared_ptr<Module>& module() const { return module_; }
  // Throws unless it is finished.
  Graph* finished() const;

 private:
  Node* operand(py::handle object);
  void expect_open() const;

  std::shared_ptr<Module> module_;
  Graph* graph_;
  Origin origin_;
  Node* token_;
  int regions_ = 0;
};

void bind_recording(py::module_& module);

}  // namespace anf::python
