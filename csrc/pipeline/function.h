// A graph that can be called with any arguments. It is compiled once for each signature.
#pragma once

#include <atomic>

#include "pipeline/guards.h"
#include "runtime/aten_call.h"
#include "runtime/executable.h"

namespace anf {

class Function;

// One form of a segment's backward: an executable or a function.
struct Backward {
  std::optional<vm::Executable> executable;
  std::vector<bool> is_read;                 // For each of the executable's arguments.
  std::shared_ptr<const Function> function;  // For create_graph.
};

// A plan, ready to run.
class Compiled {
 public:
  Compiled(Graph* source, const Signature& signature, const std::shared_ptr<Host>& host);

  // For these douts, of which some may be undefined, and these gradients.
  std::shared_ptr<const Backward> backward(size_t segment, c10::ArrayRef<at::Tensor> douts,
                                           const std::vector<bool>& wanted,
                                           bool create_graph) const;

  // The same call without Taylor mode, compiled when it is first needed. The source must still be
  // alive.
  std::shared_ptr<const Compiled> in_reverse_mode() const;

  Plan plan;
  vm::Executable forward;
  std::vector<std::optional<vm::AtenCall>> views;  // For each of the plan's steps that calls one.

 private:
  Graph* source_;
  Signature signature_;
  mutable Cache<const Backward> backwards_;
  mutable Cache<const Compiled> reverse_{1};
};

class Function {
 public:
  struct Options {
    std::vector<Varying> varying;
    // What the front end saw, for each result that is a tensor. A plan that disagrees is refused.
    std::vector<std::optional<bool>> requires_grad;
    int64_t loop_memory = vm::ListBudget::kUnlimited;
    bool is_backward = false;
  };

  // The module must not change from now on.
  Function(std::shared_ptr<const Module> module, Graph* graph, std::shared_ptr<Host> host,
           Options options);

  // Throws Unsupported if the call must run through PyTorch instead.
  std::shared_ptr<const Compiled> compiled_for(Arguments arguments) const;

  // From now on, plans keep their loops within `loop_memory`.
  void note_over_budget() const { is_over_budget_ = true; }

  Graph* graph() const { return graph_; }

 private:
  struct Outcome {
    Signature signature;
    std::shared_ptr<const Compiled> compiled;
    std::optional<Unsupported> refusal;
    bool needs_exact_sizes = false;

    bool is_covered() const { return compiled && compiled->plan.is_covered; }
  };

  std::shared_ptr<const Outcome> compile(Signature signature) const;
  std::shared_ptr<const Outcome> plan_for(Arguments arguments, Guards::Sizes sizes) const;

  std::shared_ptr<const Module> module_;
  Graph* graph_;
  std::shared_ptr<Host> host_;
  Options options_;
  Guards guards_;
  mutable Cache<const Outcome> plans_;
  mutable std::atomic<bool> is_over_budget_ = false;
};

}  // namespace anf
