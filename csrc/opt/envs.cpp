// env_get(env_set(e, k, v), j)  =>  v if j is k, otherwise env_get(e, j)
// env_get(accumulate(a, b), k)  =>  accumulate(env_get(a, k), env_get(b, k))
// env_set(e, k, zero)           =>  e, since K sets each key once
#include "opt/rewrite.h"

namespace anf {

Node* remove_envs(const Builder& builder, Node* call) {
  if (call->calls(Op::EnvSet)) {
    return call->operand(2)->type.is(Kind::Zero) ? call->operand(0) : nullptr;
  }
  if (!call->calls(Op::EnvGet) || !call->operand(1)->is_constant()) return nullptr;
  Node* key = call->operand(1);
  const auto read = [&](Node* env) { return builder.call(Op::EnvGet, {env, key}, call->declared); };

  Node* env = call->operand(0);
  while (env->calls(Op::EnvSet) && env->operand(1)->is_constant()) {
    if (env->operand(1)->value == key->value) return env->operand(2);
    env = env->operand(0);
  }
  if (env->calls(Op::Accumulate)) {
    return builder.call(Op::Accumulate, {read(env->operand(0)), read(env->operand(1))});
  }
  return env == call->operand(0) ? nullptr : read(env);
}

}  // namespace anf
