#include <algorithm>
#include <array>

#include "composite/meta_graph.h"
#include "ir/clone.h"
#include "opt/passes.h"
#include "opt/rewrite.h"

namespace anf {
namespace {

const Primitive* as_primitive(const Type& type) {
  const auto* held = type.constant() ? type.constant()->as<const Primitive*>() : nullptr;
  return held ? *held : nullptr;
}

// b... -> function(bound..., b...). The bound arguments become captures, which K understands.
Node* closure_over(const Builder& builder, Node* function, NodeSpan bound, size_t arity) {
  if (bound.size() > arity) throw TypeError("partial was given too many arguments", builder.origin);
  const Builder body(builder.graph->module->add_graph("partial"), builder.origin);
  Nodes operands(bound.begin(), bound.end());
  while (operands.size() < arity) operands.push_back(body.graph->add_parameter("", Kind::Never));
  body.graph->output = body.apply(function, std::move(operands), Kind::Never);
  return builder.constant(body.graph);
}

// How many arguments a function needs, if that is known by now.
std::optional<size_t> arity_of(const Type& function) {
  if (const Primitive* primitive = as_primitive(function)) {
    return std::ranges::count(primitive->arguments, false, [](const Argument& argument) {
      return argument.default_value.has_value();
    });
  }
  if (function.graphs().empty()) return std::nullopt;
  return function.graphs()[0]->parameters.size();
}

Node* expand(const Builder& builder, const Node* call) {
  if (std::ranges::any_of(call->operands(), [](Node* node) {
        return node->type.is(Kind::Never) && !node->calls(Op::Partial);
      })) {
    return nullptr;
  }
  if (call->calls(Op::Partial)) {
    const auto arity = arity_of(call->operand(0)->type);
    return arity ? closure_over(builder, call->operand(0), call->operands().subspan(1), *arity)
                 : nullptr;
  }
  const Value* callee = call->callee()->type.constant();
  const auto meta = callee ? callee->object<MetaGraph>() : nullptr;
  return meta ? meta->emit(builder, call->operands()) : nullptr;
}

// Returns whether anything was expanded.
bool expand_generics(Graph* root) {
  const Manager manager(root);
  bool expanded = false;
  for (Graph* graph : manager.graphs()) {
    for (Node* call : manager.calls(graph)) {
      const Builder builder(graph, call->origin);
      // A primitive that is passed around becomes a graph, so that every function value is one.
      for (size_t i = 1; i < call->inputs.size() && !call->calls(Op::Partial); ++i) {
        Node*& operand = call->inputs[i];
        if (!operand->is_constant() || !as_primitive(operand->type)) continue;
        if (call->callee()->value.object<MetaGraph>()) continue;  // It may call it with any types.
        operand = closure_over(builder, operand, {}, arity_of(operand->type).value());
        expanded = true;
      }
      call->replacement = expand(builder, call);
      expanded |= call->replacement != nullptr;
    }
  }
  return expanded;
}

bool calls_functions(Graph* root) {
  const Manager manager(root);
  return std::ranges::any_of(manager.graphs(), [&](const Graph* graph) {
    return std::ranges::any_of(manager.calls(graph), [](const Node* call) {
      return !call->primitive() || call->calls(Op::J);
    });
  });
}

}  // namespace

Graph* specialize(Graph* source, std::span<const Type> arguments, Module& into) {
  if (arguments.size() != source->parameters.size()) {
    throw TypeError(source->name + " takes " + std::to_string(source->parameters.size()) +
                    " arguments, but was given " + std::to_string(arguments.size()));
  }
  Graph* root = clone(source, into);
  const bool is_straight = !calls_functions(root);
  if (!is_straight) {
    // A separate entry keeps the arguments' types exact, even if the function calls itself.
    Node* body = into.constant(root);
    root = into.add_graph(source->name);
    for (const Node* parameter : source->parameters) root->add_parameter(parameter->name);
    root->output = Builder(root).apply(body, root->parameters);
  }
  for (size_t i = 0; i < arguments.size(); ++i) root->parameters[i]->type = arguments[i];
  if (is_straight) {
    infer_types(root);
    return root;
  }
  do {
    // Inlining gives each call its own types. Until it is over, none can be trusted.
    const Manager manager(root);
    for (const Graph* graph : manager.graphs()) {
      for (Node* call : manager.calls(graph)) call->type = Kind::Never;
      if (graph == root) continue;
      for (Node* parameter : graph->parameters) parameter->type = Kind::Never;
    }
    static constexpr std::array<Rewrite, 3> kRules = {inline_calls, remove_tuples, fold_branches};
    while (rewrite(root, kRules)) {
    }
    infer_types(root);
  } while (expand_generics(root));
  return root;
}

}  // namespace anf
