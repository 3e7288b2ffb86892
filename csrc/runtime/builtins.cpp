#include "runtime/builtins.h"

#include <algorithm>

#include "ops/host.h"
#include "ops/number.h"
#include "ops/primitives.h"
#include "runtime/executable.h"
#include "runtime/sums.h"

namespace anf::vm {
namespace {

int64_t to_index(const Register& value, size_t count) {
  const int64_t index =
      value.is_tensor() ? value.value().toTensor().item<int64_t>() : value.to_int();
  const auto size = static_cast<int64_t>(count);
  TORCH_CHECK_INDEX(index >= -size && index < size, "index ", index, " is out of range for ", count,
                    " elements");
  return index < 0 ? index + size : index;
}

Register element(const Register& tuple, const Register& index) {
  if (tuple.is_zero() || index.is_zero()) return Register::zero();
  return Register(tuple.items()[to_index(index, tuple.items().size())]);
}

Register place(const Register& index, Register value, int64_t count) {
  if (index.is_zero() || value.is_zero()) return Register::zero();
  std::vector<Register> elements(count, Register::zero());
  elements[to_index(index, count)] = std::move(value);
  return Register::tuple(elements);
}

Register env_get(const Register& env, int64_t key) {
  const std::span<const Register> entries = entries_of(env);
  return key >= 0 && key < std::ssize(entries) ? entries[key] : Register::zero();
}

Register number(const NumberFunction& function, std::span<const Register> operands) {
  c10::SmallVector<Value, 3> values;
  for (const Register& operand : operands) values.push_back(to_constant(operand.value()));
  return Register(to_runtime(function.evaluate({values.data(), values.size()})));
}

}  // namespace

bool has_zero(const Register& operand) {
  return operand.is(Register::Tag::Tuple) ? std::ranges::any_of(operand.items(), is_zero)
                                          : operand.is_zero();
}

Register run_builtin(const Instruction& instruction, const Bytecode& bytecode,
                     std::span<Register> x, Draws& draws) {
  const Primitive& primitive = *instruction.primitive;
  if (absorbs_zero(primitive) && std::ranges::any_of(x, has_zero)) return Register::zero();
  switch (primitive.op) {
    case Op::Number:
      return number(number_functions()[instruction.target], x);
    case Op::Size:
      return Register::integer(
          x[0].sizes()[c10::maybe_wrap_dim(x[1].to_int(), std::ssize(x[0].sizes()), false)]);
    case Op::Tuple:
      return Register::tuple(x);
    case Op::GetItem:
      return element(x[0], x[1]);
    case Op::Switch:
      return x[0].is_zero() ? Register::zero() : std::move(x[x[0].is_true() ? 1 : 2]);
    case Op::Place:
      return place(x[0], std::move(x[1]), x[2].to_int());
    case Op::Closure:
      return list_add(Register::zero(), 0, x);
    case Op::EnvSet:
      if (x[2].is_zero()) return std::move(x[0]);
      return list_add(std::move(x[0]), x[1].to_int(), x.subspan(2));
    case Op::EnvGet:
      return env_get(x[0], x[1].to_int());
    case Op::Accumulate:
      return accumulate(std::move(x[0]), std::move(x[1]));
    case Op::ListAdd:
      return list_add(std::move(x[0]), x[1].to_int(), x.subspan(2));
    case Op::ListStack:
      return list_stack(x[0], x[1].to_int(), x[2]);
    case Op::ListUnbind:
      return list_unbind(std::move(x[0]), x[1].to_int());
    case Op::Present:
      return Register::boolean(!element(x[0], x[1]).is_zero());
    case Op::Exit:
      if (!x[0].is_true()) throw Exit(x[1].to_int(), x[2].value());
      return {};
    case Op::KeepDraws:
      return draws.keep(x[0].is_true());
    case Op::RepeatDraws:
      draws.repeat(x[0]);
      return {};
    case Op::Materialize:
      return std::move(x[x[0].is_zero() ? 1 : 0]);
    case Op::Callback: {
      const std::vector<IValue> arguments = unpack_tuple(Register::tuple(x.subspan(1)).value());
      const Value& function = bytecode.constants[instruction.operands[0].index];
      return Register(function.object<Callback>()->call(arguments));
    }
    case Op::Fail:
      TORCH_CHECK_NOT_IMPLEMENTED(false, x[0].value().toStringRef());
    default:
      TORCH_INTERNAL_ASSERT(false, primitive.name, " was lowered");
  }
}

}  // namespace anf::vm
