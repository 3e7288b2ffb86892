#include "vm/builtins.h"

#include <ATen/Context.h>

#include <algorithm>

#include "ops/host.h"
#include "ops/number.h"
#include "ops/primitives.h"
#include "vm/sums.h"

namespace anf::vm {
namespace {

using Tuple = c10::ivalue::Tuple;

int64_t to_index(const IValue& value, size_t count) {
  const int64_t index = value.isTensor() ? value.toTensor().item<int64_t>()
                        : value.isBool() ? int64_t{value.toBool()}
                                         : value.toInt();
  const auto size = static_cast<int64_t>(count);
  TORCH_CHECK_INDEX(index >= -size && index < size, "index ", index, " is out of range for ", count,
                    " elements");
  return index < 0 ? index + size : index;
}

IValue element(const IValue& tuple, const IValue& index) {
  if (is_zero(tuple) || is_zero(index)) return zero();
  const auto& elements = tuple.toTupleRef().elements();
  return elements[to_index(index, elements.size())];
}

IValue place(const IValue& index, IValue value, int64_t count) {
  if (is_zero(index) || is_zero(value)) return zero();
  std::vector<IValue> elements(count, zero());
  elements[to_index(index, count)] = std::move(value);
  return Tuple::create(std::move(elements));
}

IValue env_get(const IValue& env, int64_t key) {
  const Env* held = capsule<Env>(env);
  if (!held) return zero();
  const auto found = std::ranges::find(held->keys, key);
  return found == held->keys.end() ? zero() : held->values[found - held->keys.begin()];
}

IValue swap_random(const IValue& device, const IValue& state) {
  at::Generator generator = at::globalContext().defaultGenerator(device.toDevice());
  const std::scoped_lock lock(generator.mutex());
  at::Tensor before = generator.get_state();
  if (state.isTensor()) generator.set_state(state.toTensor());
  return before;
}

IValue number(const NumberFunction& function, const std::vector<IValue>& operands) {
  c10::SmallVector<Value, 3> values;
  for (const IValue& operand : operands) values.push_back(to_constant(operand));
  return to_runtime(function.evaluate({values.data(), values.size()}));
}

}  // namespace

bool has_zero(const std::vector<IValue>& operands) {
  return std::ranges::any_of(operands, [](const IValue& operand) {
    return operand.isTuple() ? std::ranges::any_of(operand.toTupleRef().elements(), is_zero)
                             : is_zero(operand);
  });
}

IValue run_builtin(const Instruction& instruction, const Bytecode& bytecode,
                   std::vector<IValue>& x) {
  const Primitive& primitive = *instruction.primitive;
  if (absorbs_zero(primitive) && has_zero(x)) return zero();
  switch (primitive.op) {
    case Op::Number:
      return number(number_functions()[instruction.target], x);
    case Op::Size:
      return x[0].toTensor().size(x[1].toInt());
    case Op::Tuple:
      return Tuple::create(
          std::vector(std::make_move_iterator(x.begin()), std::make_move_iterator(x.end())));
    case Op::GetItem:
      return element(x[0], x[1]);
    case Op::SwitchLayer:
      return element(x[1], x[0]);
    case Op::Switch:
      return is_zero(x[0]) ? zero() : std::move(x[is_true(x[0]) ? 1 : 2]);
    case Op::Place:
      return place(x[0], std::move(x[1]), x[2].toInt());
    case Op::EnvSet:
      return is_zero(x[2]) ? std::move(x[0]) : env_add(x[0], x[1].toInt(), x[2]);
    case Op::EnvGet:
      return env_get(x[0], x[1].toInt());
    case Op::Accumulate:
      return accumulate(std::move(x[0]), std::move(x[1]));
    case Op::AddAt:
      return add_at(x);
    case Op::ListAdd:
      return list_add(std::move(x[0]), x[1].toInt(), std::span(x).subspan(2));
    case Op::ListSize:
      return static_cast<int64_t>(entries_of(x[0]).size());
    case Op::ListStack:
      return list_stack(x[0], x[1].toInt(), x[2]);
    case Op::ListUnbind: {
      const std::vector<at::Tensor> slices = x[0].toTensor().unbind(x[1].toInt());
      return list_of({slices.begin(), slices.end()});
    }
    case Op::Present:
      return !is_zero(element(x[0], x[1]));
    case Op::Exit:
      if (!is_true(x[0])) throw Exit(x[1].toInt(), std::move(x[2]));
      return {};
    case Op::SwapRandom:
      return swap_random(x[0], x[1]);
    case Op::Materialize:
      return std::move(x[is_zero(x[0]) ? 1 : 0]);
    case Op::Callback:
      return bytecode.constants[instruction.operands[0].index].object<Callback>()->call(
          {x.begin() + 1, x.end()});
    case Op::Fail:
      TORCH_CHECK_NOT_IMPLEMENTED(false, x[0].toStringRef());
    default:
      TORCH_INTERNAL_ASSERT(false, primitive.name, " was lowered");
  }
}

}  // namespace anf::vm
