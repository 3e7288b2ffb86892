#include "runtime/aten_call.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <numeric>

#include "ops/schema.h"
#include "runtime/loan.h"
#include "runtime/shortcuts.h"

namespace anf::vm {
namespace {

using c10::TypeKind;

// The VM's tuples become typed lists, and its numbers whatever the schema wants.
void convert(IValue& value, const c10::TypePtr& type) {
  if (value.isNone() && type->kind() == TypeKind::TensorType) value = at::Tensor();  // Undefined.
  if (value.isTensor() || value.isNone()) return;
  if (type->kind() == TypeKind::OptionalType) return convert(value, type->containedType(0));
  if (type->kind() == TypeKind::TensorType) {
    value = at::native::wrapped_scalar_tensor(value.toScalar());
  } else if (type->kind() == TypeKind::FloatType) {
    value = value.toScalar().toDouble();
  } else if (type->kind() == TypeKind::BoolType) {
    value = value.toScalar().toBool();
  } else if (type->kind() == TypeKind::IntType && value.isBool()) {
    value = int64_t{value.toBool()};
  } else if (type->kind() == TypeKind::ListType) {
    c10::impl::GenericList list(type->containedType(0));
    for (IValue element : value.isTuple() ? value.toTupleRef().elements().asArrayRef()
                                          : c10::ArrayRef<IValue>(value)) {
      convert(element, type->containedType(0));
      list.push_back(std::move(element));
    }
    value = list;
  }
}

IValue from_result(IValue value) {
  if (value.isSymInt()) return value.toSymInt().expect_int();
  return value.isList() ? c10::ivalue::Tuple::create(value.toListRef().vec()) : std::move(value);
}

bool can_overwrite(const IValue& value) {
  return value.isTensor() && is_sole_owner(value.toTensor()) &&
         value.toTensor().is_non_overlapping_and_dense();
}

// Which numbers a tensor is filled with depends on whether it has gaps, so a draw's copy keeps
// them.
at::Tensor copy_to_write(const at::Tensor& tensor, const Primitive& writer) {
  if (!writer.is_random || tensor.is_non_overlapping_and_dense()) return tensor.clone();
  return tensor.new_empty_strided(tensor.sizes(), tensor.strides()).copy_(tensor);
}

// A batched operand can't be written into a plain tensor.
bool is_plain_or_no_tensor(const IValue& value) {
  return !value.isTensor() || is_plain(value.toTensor());
}

std::optional<c10::OperatorHandle> in_place_twin(const Primitive& primitive) {
  const char* name = primitive.traits.in_place;
  return name ? std::optional(operator_handle(name)) : std::nullopt;
}

}  // namespace

struct AtenCall::Operator {
  const Primitive& primitive;
  c10::OperatorHandle handle;
  std::optional<c10::OperatorHandle> in_place;
  Shortcut shortcut = nullptr;

  void run_in_place(std::vector<IValue>& stack) const {
    if (primitive.name == "index_put" && !stack[3].toBool() && stack[1].toListRef().size() == 1 &&
        write_rows(stack[0], stack[1].toListRef()[0], stack[2])) {
      return stack.resize(1);
    }
    in_place.value().callBoxed(stack);
  }

  // The functional form of an operator that writes: its results, then the copies that it wrote.
  void run_on_copies(std::vector<IValue>& stack) const {
    std::vector<IValue> written;
    for (size_t i = 0; i < stack.size(); ++i) {
      if (!primitive.in_place->arguments[i].is_written) continue;
      if (stack[i].isTensorList()) {
        c10::List<at::Tensor> copies;
        for (const at::Tensor& tensor : stack[i].toTensorVector()) copies.push_back(tensor.clone());
        stack[i] = std::move(copies);
      } else if (stack[i].isTensor() && !can_overwrite(stack[i])) {
        stack[i] = copy_to_write(stack[i].toTensor(), primitive);
      }
      written.push_back(stack[i]);
    }
    handle.callBoxed(stack);
    stack.resize(primitive.results - written.size());
    stack.insert(stack.end(), written.begin(), written.end());
  }
};

AtenCall::AtenCall(const Primitive& primitive, std::span<const Value* const> constants) {
  // The IR is free to change a value's layout, so its `view` copies where it must.
  const bool is_view = primitive.traits.family == Family::Reshape;
  const std::string& name = (primitive.in_place ? *primitive.in_place : primitive).name;
  operator_ =
      std::make_unique<Operator>(Operator{primitive, operator_handle(is_view ? "reshape" : name),
                                          in_place_twin(primitive), find_shortcut(name)});
  for (size_t i = 0; i < constants.size(); ++i) {
    IValue& value = constants_.emplace_back();
    if (!constants[i]) {
      variables_.push_back(i);
      continue;
    }
    value = to_runtime(*constants[i]);
    convert(value, operator_->handle.schema().arguments()[i].type());
  }
}

AtenCall::AtenCall(const Primitive& primitive)
    : operator_(
          std::make_unique<Operator>(Operator{primitive, operator_handle(primitive.name), {}})),
      variables_(primitive.arguments.size()) {
  std::iota(variables_.begin(), variables_.end(), 0);
}

AtenCall::AtenCall(AtenCall&&) noexcept = default;
AtenCall::~AtenCall() = default;

void AtenCall::write(std::vector<IValue>& stack, Loan* loan) const {
  const Operator& op = *operator_;
  for (size_t i : variables_) convert(stack[i], op.handle.schema().arguments()[i].type());
  if (loan) {
    loan->keep(stack[0].toTensor(), scatter_traits(op.primitive).indexing,
               std::span(stack).subspan(1));
  }
  op.run_in_place(stack);
}

IValue AtenCall::operator()(std::vector<IValue>& stack) const {
  const Operator& op = *operator_;
  if (Loan* loan =
          op.in_place && stack[0].isTensor() ? Loan::held_by(stack[0].toTensor()) : nullptr;
      loan && std::ranges::all_of(stack, is_plain_or_no_tensor)) {
    write(stack, loan);
    return std::move(stack[0]);
  }
  if (IValue result; op.shortcut && op.shortcut(stack, result)) return result;
  for (size_t i : variables_) convert(stack[i], op.handle.schema().arguments()[i].type());
  if (op.primitive.in_place) {
    op.run_on_copies(stack);
  } else if (op.in_place && can_overwrite(stack[0]) &&
             std::ranges::all_of(stack, is_plain_or_no_tensor)) {
    op.run_in_place(stack);
  } else {
    op.handle.callBoxed(stack);
  }
  if (stack.size() == 1) return from_result(std::move(stack[0]));
  if (stack.empty()) return {};
  std::vector<IValue> results;
  for (IValue& result : stack) results.push_back(from_result(std::move(result)));
  return c10::ivalue::Tuple::create(std::move(results));
}

}  // namespace anf::vm
