// detach(x), stop(x), attach(x, history), with_rule(rule, x, ...)  =>  x
#include "opt/rewrite.h"

namespace anf {

Node* erase_gradient_marks(const Builder&, Node* call) {
  if (call->calls("detach") || call->calls(Op::Attach) || call->calls(Op::Stop))
    return call->operand(0);
  return call->calls(Op::WithRule) ? call->operand(1) : nullptr;
}

}  // namespace anf
