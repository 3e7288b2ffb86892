// switch(true, a, b)  =>  a
// switch(c, a, a)     =>  a
#include "opt/rewrite.h"

namespace anf {

Node* fold_branches(const Builder&, Node* call) {
  if (!call->calls(Op::Switch)) return nullptr;
  const Value* condition = call->operand(0)->type.constant();
  const auto known = condition ? condition->number() : std::nullopt;
  if (known) return call->operand(*known != 0 ? 1 : 2);
  return call->operand(1) == call->operand(2) ? call->operand(1) : nullptr;
}

}  // namespace anf
