#include "composite/meta_graph.h"

namespace anf {

Node* apply_now(const Builder& builder, Node* function, Nodes arguments) {
  // Never keeps a pending call out of inference until its callee has been typed.
  Node* call = builder.apply(function, std::move(arguments), Kind::Never);
  const auto meta = call->is_call() ? call->callee()->value.object<MetaGraph>() : nullptr;
  return meta ? meta->emit(builder, call->operands()) : call;
}

}  // namespace anf
