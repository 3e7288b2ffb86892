#include "runtime/update.h"

#include <ATen/ops/copy.h>
#include <ATen/ops/fill.h>

#include <algorithm>
#include <cstring>

#include "kernels/cpu/walk.h"
#include "ops/primitives.h"
#include "runtime/builtins.h"
#include "runtime/loan.h"
#include "runtime/sums.h"

namespace anf::vm {
namespace {

using Steps = std::span<const Register>;

bool is_select(Steps step) { return step[3].is(Register::Tag::None); }

std::optional<int64_t> bound_in(const Register& bound) {
  return bound.is(Register::Tag::None) ? std::nullopt : std::optional(bound.to_int());
}

at::Tensor take_step(const at::Tensor& whole, Steps step) {
  if (is_select(step)) return whole.select(step[0].to_int(), step[1].to_int());
  return whole.slice(step[0].to_int(), bound_in(step[1]), bound_in(step[2]), step[3].to_int());
}

at::Tensor take_steps(at::Tensor whole, Steps steps) {
  for (; !steps.empty(); steps = steps.subspan(kStepOperands)) whole = take_step(whole, steps);
  return whole;
}

struct RawPart {
  std::byte* data;
  c10::DimVector sizes, strides;
};

// Nothing if a step is wrong or unusual, or if the part is empty.
std::optional<RawPart> find_part(const Elements& whole, Steps steps) {
  RawPart part{whole.data, c10::DimVector(whole.sizes), c10::DimVector(whole.strides)};
  for (; !steps.empty(); steps = steps.subspan(kStepOperands)) {
    const int64_t rank = std::ssize(part.sizes);
    const int64_t dim = steps[0].to_int() + (steps[0].to_int() < 0 ? rank : 0);
    if (dim < 0 || dim >= rank) return std::nullopt;
    const int64_t size = part.sizes[dim];
    const auto from_front = [&](int64_t index) { return index < 0 ? index + size : index; };
    const int64_t start = from_front(bound_in(steps[1]).value_or(0));
    if (start < 0 || start >= size) return std::nullopt;
    part.data += start * part.strides[dim] * static_cast<int64_t>(c10::elementSize(whole.dtype));
    if (is_select(steps)) {
      part.sizes.erase(part.sizes.begin() + dim);
      part.strides.erase(part.strides.begin() + dim);
      continue;
    }
    const int64_t end = std::min(size, from_front(bound_in(steps[2]).value_or(size)));
    if (steps[3].to_int() != 1 || end <= start) return std::nullopt;
    part.sizes[dim] = end - start;
  }
  return part;
}

// The zeros that an absent sum stands for take after the last tensor, which holds the addends.
Register zeros_for(std::span<const Register> values, const Register& sizes) {
  const Register& like =
      *std::find_if(values.rbegin(), values.rend(), std::mem_fn(&Register::is_tensor));
  const std::optional<Elements> elements = like.elements();
  const Ints wanted = integers_in(sizes);
  if (elements && c10::multiply_integers(wanted) <= kernels::cpu::kMaxWalk) {
    return Register(zeros_on_cpu(elements->dtype, wanted));
  }
  return Register(like.value().toTensor().new_zeros(wanted));
}

bool holds_only_plain(const Register& reg) {
  if (reg.is(Register::Tag::Tuple)) {
    return std::ranges::all_of(
        reg.items(), [](const IValue& x) { return !x.isTensor() || is_plain(x.toTensor()); });
  }
  return !reg.is(Register::Tag::Tensor) || is_plain(reg.value().toTensor());
}

// In `x[i] = x[j]`, only the part that is read stands in the way of writing in place.
void copy_views_of(const at::Tensor& whole, std::span<Register> values) {
  for (Register& value : values) {
    if (!value.is(Register::Tag::Tensor) && !value.is(Register::Tag::TensorView)) continue;
    const at::Tensor tensor = value.value().toTensor();
    if (tensor.is_alias_of(whole)) value = Register(tensor.clone());
  }
}

std::vector<IValue> stack_of(at::Tensor self, std::span<Register> values) {
  std::vector<IValue> stack;
  stack.reserve(values.size() + 1);
  stack.emplace_back(std::move(self));
  for (Register& value : values) stack.push_back(std::move(value).value());
  return stack;
}

}  // namespace

Update::Update(Op op, const Value& how)
    : is_sum_(op == Op::AddAt),
      change_(is_sum_ ? Change::Add : Change::Replace),
      first_value_(position_of_how(op) + 1) {
  const auto* name = how.as<std::string>();
  if (!name) return;
  const Primitive& named = *primitive(*name);
  value_count_ = named.arguments.size() - 1;
  if (named.traits.in_place) {
    change_ = Change::Index;
    call_.emplace(named, std::vector<const Value*>(named.arguments.size()));
  } else {
    change_ = named.arguments.at(1).is_tensor ? Change::Copy : Change::Fill;
  }
}

// Says whether it could be done without ATen, whose calls cost more than a small part does.
bool Update::run_raw(const Register& whole, std::span<const Register> values, Steps steps) const {
  const std::optional<Elements> memory = whole.elements();
  const auto part = memory && change_ != Change::Index ? find_part(*memory, steps) : std::nullopt;
  const int64_t count = part ? c10::multiply_integers(part->sizes) : 0;
  if (!memory || !part || count == 0 || count > kernels::cpu::kMaxWalk) return false;
  const auto bytes = static_cast<int64_t>(c10::elementSize(memory->dtype));
  if (change_ == Change::Fill) {
    // Gradients blank what was overwritten. Zero has the same bits in all of these dtypes.
    const bool is_zero = values[0].is(Register::Tag::Int) && values[0].to_int() == 0;
    if (!is_zero || !is_float_or_double(memory->dtype)) return false;
    static constexpr std::array<double, 4096> kZeros{};
    c10::DimVector strides(part->sizes.size(), 0);
    if (!strides.empty() && part->sizes.back() <= std::ssize(kZeros)) strides.back() = 1;
    kernels::cpu::Walk(part->sizes, part->strides, strides).copy(part->data, kZeros.data(), bytes);
    return true;
  }
  const std::optional<Elements> from = values[0].elements();
  if (!from || from->dtype != memory->dtype || from->sizes != c10::IntArrayRef(part->sizes) ||
      (change_ == Change::Add && !is_float_or_double(from->dtype))) {
    return false;
  }
  const kernels::cpu::Walk walk(part->sizes, part->strides, from->strides);
  if (change_ == Change::Add) {
    using kernels::Element;
    walk.add(part->data, from->data, from->dtype == DType::Float ? Element::F32 : Element::F64);
  } else {
    walk.copy(part->data, from->data, bytes);
  }
  return true;
}

void Update::run_in_place(const at::Tensor& part, std::span<Register> values, Loan* loan) const {
  if (call_) {
    std::vector<IValue> stack = stack_of(part, values);
    return call_->write(stack, loan);
  }
  const IValue value = std::move(values[0]).value();
  if (change_ == Change::Fill) {
    part.fill_(value.toScalar());
  } else if (change_ == Change::Add) {
    part.add_(value.toTensor());
  } else {
    TORCH_CHECK(change_ == Change::Copy || value.toTensor().sizes() == part.sizes(),
                "a part of sizes ", part.sizes(), " can't be replaced by a tensor of sizes ",
                value.toTensor().sizes());
    part.copy_(value.toTensor());
  }
}

at::Tensor Update::run_on_copy(const at::Tensor& whole, std::span<Register> values,
                               Steps steps) const {
  if (!steps.empty()) {
    const at::Tensor part =
        run_on_copy(take_step(whole, steps), values, steps.subspan(kStepOperands));
    if (is_select(steps)) return whole.select_scatter(part, steps[0].to_int(), steps[1].to_int());
    return whole.slice_scatter(part, steps[0].to_int(), bound_in(steps[1]), bound_in(steps[2]),
                               steps[3].to_int());
  }
  if (call_) {
    std::vector<IValue> stack = stack_of(whole, values);
    return (*call_)(stack).toTensor();
  }
  const IValue value = std::move(values[0]).value();
  if (change_ == Change::Fill) return at::fill(whole, value.toScalar());
  if (change_ == Change::Add) return whole.add(value.toTensor());
  return change_ == Change::Copy ? at::copy(whole, value.toTensor()) : value.toTensor();
}

Register Update::operator()(std::span<Register> operands) const {
  Register& whole = operands[0];
  const std::span<Register> values = operands.subspan(first_value_, value_count_);
  const Steps steps = operands.subspan(first_value_ + value_count_);
  if (std::ranges::any_of(operands.subspan(1), has_zero)) {
    return is_sum_ ? std::move(whole) : Register::zero();
  }
  if (whole.is_zero() && !is_sum_) return Register::zero();
  if (whole.is_zero()) whole = zeros_for(values, operands[1]);
  if (whole.prepare_to_write() && run_raw(whole, values, steps)) return std::move(whole);

  at::Tensor tensor = std::move(whole).value().toTensor();
  if (!is_plain(tensor) || !std::ranges::all_of(values, holds_only_plain)) {
    if (change_ != Change::Add) return Register(run_on_copy(tensor, values, steps));
    // The sum takes after the addend, which may be batched.
    tensor = values[0].value().toTensor().new_zeros(tensor.sizes()).add(tensor);
    run_in_place(take_steps(tensor, steps), values, nullptr);
    return Register(std::move(tensor));
  }
  copy_views_of(tensor, values);
  if (call_ && steps.empty()) {
    std::vector<IValue> stack = stack_of(std::move(tensor), values);
    return Register((*call_)(stack));
  }
  Loan* loan = Loan::held_by(tensor);
  if (!loan && !(is_sole_owner(tensor) && tensor.is_non_overlapping_and_dense())) {
    tensor = tensor.is_non_overlapping_and_dense() ? clone_of(tensor)
                                                   : tensor.clone(at::MemoryFormat::Contiguous);
  }
  if (loan && !call_) loan->keep(take_steps(tensor, steps));
  whole = Register(std::move(tensor));
  if (!(loan || whole.prepare_to_write()) || !run_raw(whole, values, steps))
    run_in_place(take_steps(whole.value().toTensor(), steps), values, loan);
  return std::move(whole);
}

}  // namespace anf::vm
