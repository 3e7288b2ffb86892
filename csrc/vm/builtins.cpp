#include "vm/builtins.h"

#include <ATen/ops/add.h>

#include <algorithm>

#include "ops/host.h"
#include "ops/number.h"
#include "ops/primitives.h"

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

bool is_true(const IValue& value) {
  return value.isTensor() ? value.toTensor().is_nonzero()
                          : to_constant(value).number().value_or(0) != 0;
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

IValue accumulate(const IValue& a, const IValue& b);

// Adds to whatever the key holds, which for env_set is nothing.
IValue env_add(const IValue& env, c10::ArrayRef<int64_t> keys, c10::ArrayRef<IValue> values) {
  auto sum = c10::make_intrusive<Env>();
  if (const Env* held = capsule<Env>(env)) {
    sum->keys = held->keys;
    sum->values = held->values;
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto position =
        static_cast<size_t>(std::ranges::find(sum->keys, keys[i]) - sum->keys.begin());
    if (position < sum->keys.size()) {
      sum->values[position] = accumulate(sum->values[position], values[i]);
    } else {
      sum->keys.push_back(keys[i]);
      sum->values.push_back(values[i]);
    }
  }
  return IValue::make_capsule(std::move(sum));
}

IValue accumulate(const IValue& a, const IValue& b) {
  if (is_zero(a) || is_zero(b)) return is_zero(a) ? b : a;
  if (a.isTensor()) return at::add(a.toTensor(), b.toTensor());
  if (const Env* env = capsule<Env>(b)) return env_add(a, env->keys, env->values);
  std::vector<IValue> sums = a.toTupleRef().elements().vec();
  for (size_t i = 0; i < sums.size(); ++i)
    sums[i] = accumulate(sums[i], b.toTupleRef().elements().at(i));
  return Tuple::create(std::move(sums));
}

IValue number(const Primitive& primitive, const std::vector<IValue>& operands) {
  c10::SmallVector<Value, 3> values;
  for (const IValue& operand : operands) values.push_back(to_constant(operand));
  return to_runtime(number_function(primitive.name).evaluate({values.data(), values.size()}));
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
      return number(primitive, x);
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
      return accumulate(x[0], x[1]);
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
