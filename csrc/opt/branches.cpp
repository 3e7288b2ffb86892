// switch(true, a, b)      =>  a
// switch(c, a, a)         =>  a
// switch_layer(2, tuple)  =>  getitem(tuple, 2)
#include "ops/shapes.h"
#include "opt/rewrite.h"

namespace anf {

Node* fold_branches(const Builder& builder, Node* call) {
  if (call->calls(Op::Switch)) {
    const Value* condition = call->operand(0)->type.constant();
    const auto known = condition ? condition->number() : std::nullopt;
    if (known) return call->operand(*known != 0 ? 1 : 2);
    return call->operand(1) == call->operand(2) ? call->operand(1) : nullptr;
  }
  if (!call->calls(Op::SwitchLayer)) return nullptr;
  const auto index =
      wrap_dim(call->operand(0)->type, std::ssize(call->operand(1)->type.elements()));
  return index ? builder.item(call->operand(1), *index) : nullptr;
}

}  // namespace anf
