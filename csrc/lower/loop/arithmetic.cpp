// Calls that compute on elements.
#include <algorithm>

#include "lower/kernel_call.h"
#include "lower/loop/matrices.h"
#include "lower/loop/product.h"
#include "lower/loop/tensors.h"
#include "ops/infer.h"
#include "ops/shapes.h"

namespace anf::vm::loop {
namespace {

// An operator with an absent operand gives an absent result.
Presence presence_of_all(Values& values, const Node* call) {
  Presence present;
  for (const Node* operand : arguments_of(call)) present = both(present, values.presence(operand));
  return present;
}

// accumulate and materialize are the calls that absence doesn't pass through.
void emit_sum_of_gradients(Values& values, const Node* call) {
  const Presence first = values.presence(call->operand(0));
  const Presence second = values.presence(call->operand(1));
  const auto formula = [&](Nest& nest, const Values::StepOf& step_of) {
    const auto or_else = [&](const Presence& present, int step, int otherwise) {
      return present ? nest.steps.add({Math::Where, {nest.add_input(*present), step, otherwise}})
                     : step;
    };
    const int a = step_of(call->operand(0));
    const int b = step_of(call->operand(1));
    if (call->calls(Op::Materialize)) return or_else(first, a, b);
    const int nothing = nest.steps.add({Math::Constant, {}, -0.0});  // Adding it changes no bit.
    return nest.steps.add({Math::Add, {or_else(first, a, nothing), or_else(second, b, nothing)}});
  };
  const TensorType* type = call->type.tensor();
  if (!type || !type->has_sizes() || !is_float_or_double(type->dtype)) {
    throw NoCode("a sum of type " + call->type.str());
  }
  values.add_to_nest(call, type->sizes, scalar_of(type->dtype), either(first, second), formula);
}

// The dimensions that sum_to_size reduces, unless that hangs on whether some size is 1.
std::optional<std::vector<bool>> dims_summed_to(const TensorType& from, const TensorType& to) {
  if (!surely_broadcasts(to.sizes, from.sizes)) return std::nullopt;
  std::vector<bool> dims(from.rank() - to.rank(), true);
  for (const Size& size : to.sizes) dims.push_back(size != from.sizes[dims.size()]);
  return dims;
}

std::optional<Values::Reduction> reduction_in(const Node* call) {
  const std::vector<Type> types = types_of(call->operands());
  const TensorType* self = types.empty() ? nullptr : types[0].tensor();
  const TensorType* result = call->type.tensor();
  if (!self || !result || !self->has_sizes() || !is_float_or_double(result->dtype))
    return std::nullopt;
  if (const auto dims = searched_dims(*call->primitive(), types)) {
    if (!self->numel().is_at_least(1)) return std::nullopt;  // It may be an error.
    return Values::Reduction{*dims, call->calls(Family::Largest) ? Math::Maximum : Math::Minimum};
  }
  const auto dims = call->calls("sum_to_size") ? dims_summed_to(*self, *result)
                                               : summed_dims(*call->primitive(), types);
  if (!dims) return std::nullopt;
  Size count = 1;
  for (int64_t d = 0; d < self->rank() && call->calls(Family::Mean); ++d) {
    if ((*dims)[d]) count = count * self->sizes[d];
  }
  if (!(count.constant() > 0)) return std::nullopt;
  return Values::Reduction{*dims, Math::Add, 1 / static_cast<double>(count.hint())};
}

bool emit_test_of_all(Values& values, const Node* call) {
  const Node* self = call->operand(0);
  const TensorType* type = self->type.tensor();
  if (!type || !type->has_sizes() || type->dtype != DType::Bool || !type->numel().is_at_least(1))
    return false;
  const Values::Reduction reduction{std::vector<bool>(type->rank(), true),
                                    call->calls("any") ? Math::Maximum : Math::Minimum};
  const auto formula = [&](Nest&, const Values::StepOf& step_of) { return step_of(self); };
  values.add_to_nest(call, type->sizes, ir::Scalar::F32, {}, formula, reduction);
  return true;
}

// Arithmetic that first rounds a tensor of ints to its own dtype, as a nest does when it loads one.
std::optional<Space> space_with_ints(const Node* call) {
  constexpr std::array kNames = {"add.Tensor", "sub.Tensor",  "mul.Tensor", "div.Tensor",
                                 "mul.Scalar", "rsub.Scalar", "_to_copy"};
  const TensorType* result = call->type.tensor();
  if (!result || !result->has_sizes() || !is_float_or_double(result->dtype) ||
      std::ranges::none_of(kNames, [&](const char* name) { return call->calls(name); })) {
    return std::nullopt;
  }
  bool has_ints = false;
  for (const Node* operand : call->operands()) {
    const TensorType* type = operand->type.tensor();
    if (type ? !type->has_sizes() || !surely_broadcasts(type->sizes, result->sizes)
             : !operand->type.is_number() && !operand->type.value()) {
      return std::nullopt;
    }
    has_ints |= type && (type->dtype == DType::Long || type->dtype == DType::Int);
  }
  const auto compute =
      result->dtype == DType::Double ? kernels::Element::F64 : kernels::Element::F32;
  return has_ints ? std::optional(Space{result->sizes, compute, true, result->device})
                  : std::nullopt;
}

bool is_one(const Node* node) {
  return node->type.constant() && node->type.constant()->number() == 1;
}

// The sum that is a product's one user, if the product can be added straight to its other term.
const Node* sum_in_place(Values& values, const Manager& manager, const Node* product) {
  constexpr int64_t kSmall = 64;  // Up to this, a sum is better fused with what follows it.
  const auto uses = manager.uses(product);
  const Node* sum = uses.size() == 1 ? uses[0].user : nullptr;
  const TensorType& type = *product->type.tensor();
  if (!sum || type.numel().hint() <= kSmall) return nullptr;
  const bool is_add =
      sum->calls("add.Tensor") && is_one(sum->operand(2)) && !sum->type.maybe_zero();
  if (!is_add && !sum->calls(Op::Accumulate)) return nullptr;
  const Node* other = sum->operand(sum->operand(0) == product ? 1 : 0);
  const TensorType* term = other->type.tensor();
  if (!term || term->sizes != type.sizes || term->dtype != type.dtype ||
      !values.is_defined(other) || !values.can_overwrite(other, sum)) {
    return nullptr;
  }
  const int buffer = values.array(other).pieces[0].buffer;
  const auto is_there = [&](const Node* factor) {
    return factor->type.tensor() && values.plain(factor).pieces[0].buffer == buffer;
  };
  return std::ranges::any_of(product->operands(), is_there) ? nullptr : sum;
}

}  // namespace

std::optional<NestPlace> place_in_nest(const Node* call) {
  const TensorType* type = call->type.tensor();
  if (!call->primitive() || !type) return std::nullopt;
  if (call->calls(Op::Accumulate) || call->calls(Op::Materialize)) return NestPlace{type->sizes};
  if (reduction_in(call)) return NestPlace{call->operand(0)->type.tensor()->sizes, true};
  const std::optional<Space> space = region_space(call);
  if (!space || !space->is_elementwise || call->calls(Family::Fill)) return std::nullopt;
  return NestPlace{space->shape};
}

bool emit_elementwise(Values& values, const Node* call) {
  if (call->calls(Op::Accumulate) || call->calls(Op::Materialize)) {
    emit_sum_of_gradients(values, call);
    return true;
  }
  if (call->calls("any") || call->calls("all") || call->calls("_is_all_true"))
    return emit_test_of_all(values, call);
  if (const auto reduction = reduction_in(call)) {
    const Node* self = call->operand(0);
    const auto formula = [&](Nest&, const Values::StepOf& step_of) { return step_of(self); };
    values.add_to_nest(call, self->type.tensor()->sizes, scalar_of(call->type.tensor()->dtype),
                       values.presence(self), formula, reduction);
    return true;
  }
  std::optional<Space> space = region_space(call);
  if (!space) space = space_with_ints(call);
  if (!space || !space->is_elementwise || !space->device.is_cpu()) return false;
  const auto formula = [&](Nest& nest, const Values::StepOf& step_of) {
    const auto operand = [&](size_t i) { return step_of(call->operand(i)); };
    return find_formula(*call->primitive())->emit(nest.steps, call, operand);
  };
  const ir::Scalar compute =
      space->compute == kernels::Element::F64 ? ir::Scalar::F64 : ir::Scalar::F32;
  values.add_to_nest(call, space->shape, compute, presence_of_all(values, call), formula);
  return true;
}

bool emit_product(Values& values, const Manager& manager, const Node* call) {
  const bool is_dot = call->calls("dot");
  if (!is_dot && !(call->calls(Family::Product) && has_library_kernel(call))) return false;
  const bool has_addend = call->calls("addmm");
  const Array left = values.plain(call->operand(has_addend ? 1 : 0));
  const Array right = values.plain(call->operand(has_addend ? 2 : 1));
  const Presence present = presence_of_all(values, call);
  if (is_dot && (left.rank() != 1 || left.sizes != right.sizes || left.dtype != right.dtype ||
                 !is_float_or_double(left.dtype))) {
    return false;
  }
  const auto multiply = [&](Array out, bool adds) {
    while (out.rank() < 2) out = unsqueezed(out, out.rank());
    emit_product(values.frame(), is_dot ? unsqueezed(left, 0) : left,
                 right.rank() == 1 ? unsqueezed(right, 1) : right, out, adds);
  };

  if (const Node* sum = has_addend ? nullptr : sum_in_place(values, manager, call)) {
    Array out = values.array(sum->operand(sum->operand(0) == call ? 1 : 0));
    ir::Builder& builder = values.frame().builder;
    fill_if_absent(values.frame(), out);
    builder.when(present ? *present : builder.boolean(true), [&] { multiply(out, true); });
    out.present = either(out.present, present);
    values.define(sum, out);
    return true;
  }
  const std::optional<Array> addend =
      has_addend ? std::optional(values.array(call->operand(0))) : std::nullopt;
  Array out = values.output_for(call);
  if (addend) emit_copy(values.frame(), *addend, out);
  multiply(out, has_addend);
  out.present = present;
  values.define(call, out);
  return true;
}

bool emit_matrices(Values& values, const Node* call) {
  if (call->calls("_linalg_check_errors")) {
    const Array info = values.array(call->operand(0));
    values.define(call, Item());
    return info.pieces.empty() && info.fill == 0;
  }
  if (!is_matrix_function(call)) return false;
  const bool has_one = call->primitive()->results == 1;
  const auto output = [&](size_t i) {
    if (has_one) return values.output_for(call);
    const TensorType* type =
        call->type.is(Kind::Tuple) ? call->type.elements().at(i).tensor() : nullptr;
    if (!type || !type->has_sizes()) throw NoCode("a value of type " + call->type.str());
    return values.scratch(TensorType::dense(type->dtype, type->device, type->sizes));
  };
  const auto operand = [&](size_t i) { return values.plain(call->operand(i)); };
  Item results;
  for (Array& result : emit_matrix_function(values.frame(), {call, operand, output})) {
    result.present = presence_of_all(values, call);
    results.elements.push_back({std::move(result)});
  }
  values.define(call, has_one ? results.elements[0] : results);
  return true;
}

}  // namespace anf::vm::loop
