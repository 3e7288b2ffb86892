#include "pipeline/expanded.h"

#include <algorithm>
#include <array>

#include "ops/control.h"
#include "opt/passes.h"
#include "transforms/k/expand.h"

namespace anf {
namespace {

// As in PyTorch's own export, a custom rule serves only the gradients that are taken inside.
void drop_custom_rules(Graph* root) {
  const Manager manager(root);
  for (const Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      if (call->calls(Op::WithRule)) call->replacement = call->operand(1);
    }
  }
}

void check_exportable_control(const Node* call) {
  const auto refuse = [&](const std::string& what) {
    throw Unsupported(what + " for export", call->origin);
  };
  if (call->calls(Op::SwitchLayer)) refuse("a call of a function that is chosen at run time");
  if (call->calls(Op::Invoke)) {
    if (Manager(bodies_of(call)[0]).root_is_recursive()) refuse("a recursion");
    return;
  }
  const std::string name = call->calls(Op::Loop) ? "a staged loop" : "a staged branch";
  for (const Type& result : call->type.elements()) {
    if (result.is(Kind::List) || (result.maybe_zero() && !result.is(Kind::Zero))) {
      refuse(name + " that fills a list or that an inner gradient passes through");
    }
    if (result.is(Kind::Any) || (result.tensor() && !result.tensor()->has_sizes())) {
      refuse(name + " that changes a tensor's sizes");
    }
  }
}

void check_exportable(const Node* call) {
  constexpr std::array kPlain = {Op::Aten,    Op::Number, Op::Size, Op::Bind,   Op::Tuple,
                                 Op::GetItem, Op::After,  Op::Stop, Op::Attach, Op::Exit};
  const Primitive* primitive = call->primitive();
  if (call->calls(Op::Callback) || call->calls(Op::Fail)) {
    throw Unsupported("an inner gradient that has no rule, for export", call->origin);
  }
  if (!primitive || std::ranges::count(kPlain, primitive->op) == 0 || call->type.is(Kind::List)) {
    throw Unsupported("a list or a function that is built at run time, for export", call->origin);
  }
  if (primitive->name.find("torch_anf::") != std::string::npos) {
    throw Unsupported("code that needs torch_anf to run, for export", call->origin);
  }
}

}  // namespace

Expanded::Expanded(Graph* source, const Signature& signature, std::shared_ptr<Host> host)
    : module(std::move(host)),
      graph(specialize(source, signature.types, module)),
      written(run_pass("functionalize", functionalize, graph, signature.placements)) {
  run_pass("pin_observed", pin_observed, graph);
  run_pass("pin_makers", pin_makers, graph);
  differentiate(graph);
  run_pass("drop_custom_rules", drop_custom_rules, graph);

  // Control flow comes first, since it is the cause of most other obstacles.
  const Manager manager(graph);
  for (const bool checks_control : {true, false}) {
    for (const Graph* body : manager.graphs()) {
      for (const Node* call : manager.calls(body)) {
        if (is_control(call) != checks_control) continue;
        checks_control ? check_exportable_control(call) : check_exportable(call);
      }
    }
  }
}

}  // namespace anf
