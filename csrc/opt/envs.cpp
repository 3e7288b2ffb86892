// env_get(env_set(e, k, v), j)        =>  env_get(e, j), plus v if j is k
// env_set(e, k, zero)                 =>  e
// accumulate(e, env_set(zero, k, v))  =>  env_set(e, k, v)
#include "opt/rewrite.h"

namespace anf {

Node* remove_envs(const Builder& builder, Node* call) {
  if (call->calls(Op::EnvSet)) {
    return call->operand(2)->type.is(Kind::Zero) ? call->operand(0) : nullptr;
  }
  for (size_t side = 0; side < 2 && call->calls(Op::Accumulate); ++side) {
    const Node* term = call->operand(1 - side);
    if (!term->calls(Op::EnvSet) || !term->operand(0)->type.is(Kind::Zero)) continue;
    return builder.call(Op::EnvSet, {call->operand(side), term->operand(1), term->operand(2)});
  }
  if (!call->calls(Op::EnvGet) || !call->operand(1)->is_constant()) return nullptr;
  Node* key = call->operand(1);
  const Node* env = call->operand(0);
  if (!env->calls(Op::EnvSet) || !env->operand(1)->is_constant()) return nullptr;
  Node* earlier = builder.call(Op::EnvGet, {env->operand(0), key}, call->declared);
  if (env->operand(1)->value != key->value) return earlier;
  return builder.call(Op::Accumulate, {earlier, env->operand(2)});
}

}  // namespace anf
