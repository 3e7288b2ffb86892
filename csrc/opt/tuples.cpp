// getitem((a, b), 1)        =>  b
// getitem(after(x, t), i)   =>  after(getitem(x, i), t)
// place(1, x, 3)            =>  (zero, x, zero)
// accumulate((a, b), c)     =>  (accumulate(a, c[0]), accumulate(b, c[1]))
#include "composite/sensitivity.h"
#include "ops/shapes.h"
#include "opt/rewrite.h"

namespace anf {
namespace {

Node* read_tuple(const Builder& builder, const Node* call) {
  Node* tuple = call->operand(0);
  if (tuple->calls(Op::After)) {
    Node* element = builder.call(Op::GetItem, {tuple->operand(0), call->operand(1)});
    return builder.call(Op::After, {element, tuple->operand(1)});
  }
  if (!tuple->calls(Op::Tuple)) return nullptr;
  const auto index = wrap_dim(call->operand(1)->type, std::ssize(tuple->operands()));
  return index ? tuple->operand(*index) : nullptr;
}

Node* place(const Builder& builder, const Node* call) {
  const int64_t count = call->operand(2)->type.integer().value_or(0);
  const auto index = wrap_dim(call->operand(0)->type, count);
  if (!index) return nullptr;
  Nodes elements(count, builder.zero());
  elements[*index] = call->operand(1);
  return builder.tuple(std::move(elements));
}

}  // namespace

Node* remove_tuples(const Builder& builder, Node* call) {
  if (call->calls(Op::GetItem)) return read_tuple(builder, call);
  if (call->calls(Op::Place)) return place(builder, call);
  if (call->calls(Op::Accumulate) && call->operand(0)->type.is(Kind::Tuple) &&
      call->operand(1)->type.is(Kind::Tuple)) {
    return add_sensitivities(builder, call->operand(0), call->operand(1));
  }
  return nullptr;
}

}  // namespace anf
