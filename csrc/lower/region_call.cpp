// Element-wise calls and sums, as regions.
#include <algorithm>

#include "lower/kernel_call.h"
#include "ops/elementwise.h"
#include "ops/infer.h"
#include "ops/shapes.h"

namespace anf::vm {
namespace {

using kernels::Element;

bool is_half(DType dtype) { return dtype == DType::Half || dtype == DType::BFloat16; }

std::optional<Element> element_of(DType dtype) {
  if (is_half(dtype)) return dtype == DType::Half ? Element::F16 : Element::BF16;
  if (dtype == DType::Float) return Element::F32;
  if (dtype == DType::Double) return Element::F64;
  return dtype == DType::Bool ? std::optional(Element::Bool) : std::nullopt;
}

bool is_reshape(const Node* call) { return call->calls(Family::Reshape); }
bool is_sum(const Node* call) { return call->calls(Family::Sum) || call->calls(Family::Mean); }

Size summed_count(const Shape& sizes, const std::vector<bool>& dims) {
  Size count = 1;
  for (size_t d = 0; d < sizes.size(); ++d) count = dims[d] ? count * sizes[d] : count;
  return count;
}

// Whether a sum or a reshape is surely valid, and needs no number that only a run has.
bool is_decided(const Node* call, Types operands) {
  if (is_sum(call)) {
    const auto dims = summed_dims(*call->primitive(), operands);
    return dims && (call->calls(Family::Sum) ||
                    summed_count(operands[0].tensor()->sizes, *dims).constant());
  }
  const auto views = infer_views(*call->primitive(), operands);
  const TensorType& result = *call->type.tensor();
  return views && operands[1].value() && result.is_contiguous() &&
         views->front().type.sizes == result.sizes &&
         are_same(result.numel(), operands[0].tensor()->numel());
}

bool is_readable(const Type& type) {
  if (const TensorType* tensor = type.tensor()) {
    return is_addressable(type) && element_of(tensor->dtype) &&
           !(tensor->device.is_cpu() && is_half(tensor->dtype));
  }
  if (type.maybe_zero() || type.is(Kind::Complex)) return false;
  return type.is_number() || type.value();
}

class RegionBuilder {
 public:
  RegionBuilder(const Space& space, Element compute, const Locations& locations,
                bool tracks_presence)
      : locations_(locations), device_(space.device), shape_(space.shape) {
    region_.compute = compute;
    if (tracks_presence) presences_.emplace();
  }

  void add(const Node* call) {
    const bool is_sum = call->calls(Op::Accumulate);
    const auto operand = [&](size_t i) {
      return is_sum ? term_of(call->operand(i)) : step_of(call->operand(i));
    };
    values_[call] = find_formula(*call->primitive())->emit(steps_, call, operand);
    if (!presences_) return;
    Presences::Rule rule{.needs_all = !is_sum};
    for (Node* given : call->operands()) {
      if (locations_.stored(given).base->type.maybe_zero()) step_of(given);
      const auto found = rules_.find(given);
      if (found == rules_.end() && is_sum) return;
      if (found != rules_.end()) rule.operands.push_back(found->second);
    }
    if (!rule.operands.empty()) add_rule(call, std::move(rule));
  }

  void store(const Node* call) {
    const TensorType& type = *call->type.tensor();
    kernels::OutputOf<Size> output{values_.at(call), {element_of(type.dtype).value()}};
    Shape strides = is_reshape(call) ? contiguous_strides(shape_) : type.strides.value();
    if (const auto dims = summed_dims(*call->primitive(), types_of(call->operands()))) {
      Shape kept = shape_;
      for (size_t d = 0; d < kept.size(); ++d) kept[d] = (*dims)[d] ? 1 : kept[d];
      strides = contiguous_strides(kept);
      for (size_t d = 0; d < kept.size(); ++d) strides[d] = (*dims)[d] ? 0 : strides[d];
      if (call->calls(Family::Mean)) {
        output.scale = 1 / static_cast<double>(summed_count(shape_, *dims).constant().value());
      }
    }
    output.access.strides = std::move(strides);
    region_.outputs.push_back(std::move(output));
    if (const auto rule = rules_.find(call); rule != rules_.end())
      presences_->outputs.emplace_back(outputs_.size(), rule->second);
    outputs_.push_back({call, &type, !is_sum(call) && !is_reshape(call)});
  }

  KernelCall finish() {
    region_.steps = std::move(steps_.list);
    region_.shape = shape_;
    for (KernelCall::Input& input : inputs_) {
      const auto same_memory = [&](const KernelCall::Input& other) {
        return !other.is_presence &&
               locations_.of(other.node).base == locations_.of(input.node).base;
      };
      // On a device, another stream may still be reading what only we hold.
      input.can_overwrite = device_.is_cpu() && !input.is_presence && input.node->type.tensor() &&
                            input.node->type.tensor()->sizes == shape_ &&
                            std::ranges::count_if(inputs_, same_memory) == 1;
    }
    Recipe recipe{.is_symbolic = kernels::has_symbols(region_)};
    recipe.work = std::make_shared<kernels::Work>(std::move(region_));
    return {std::move(recipe), std::move(inputs_), std::move(outputs_), std::move(presences_)};
  }

 private:
  int step_of(Node* node) {
    if (const auto found = values_.find(node); found != values_.end()) return found->second;
    if (const auto number = known_value(node)) {
      return steps_.add({Math::Constant, {}, *number});
    }
    if (const Node* base = locations_.of(node).base; is_cheaper_than_a_launch(base)) {
      const auto operand = [&](size_t i) { return step_of(base->operand(i)); };
      return values_[node] = find_formula(*base->primitive())->emit(steps_, base, operand);
    }
    kernels::AccessOf<Size> access{Element::F64, Shape(shape_.size()), true};
    if (const TensorType* type = node->type.tensor()) {
      access.element = element_of(type->dtype).value();
      access.is_on_host = type->device != device_;
      const size_t added = shape_.size() - type->sizes.size();
      for (size_t d = 0; d < type->sizes.size(); ++d) {
        if (type->sizes[d] != 1) access.strides[added + d] = type->strides.value()[d];
      }
    }
    region_.inputs.push_back(std::move(access));
    if (presences_ && locations_.stored(node).base->type.maybe_zero())
      add_rule(node, {static_cast<int>(inputs_.size())});
    inputs_.push_back({node});
    return values_[node] = steps_.add({Math::Load, {static_cast<int>(inputs_.size()) - 1}});
  }

  // A mean's backward starts by dividing one number. On a device, each reader does that for itself.
  bool is_cheaper_than_a_launch(const Node* node) const {
    if (device_.is_cpu() || node->origin.role != Role::Backward || node->type.maybe_zero() ||
        !(node->calls("div.Tensor") || node->calls("div.Scalar"))) {
      return false;
    }
    const std::optional<Space> space = region_space(node);
    return space && space->shape.empty() && space->device == device_ &&
           space->compute == region_.compute && node->operand(0)->is_parameter() &&
           node->operand(1)->is_constant();
  }

  void add_rule(const Node* node, Presences::Rule rule) {
    rules_[node] = static_cast<int>(presences_->rules.size());
    presences_->rules.push_back(std::move(rule));
  }

  // An absent input reads as zeros. What was computed from those may be NaN, and must be left out.
  int term_of(Node* node) {
    const int step = step_of(node);
    const auto rule = rules_.find(node);
    if (rule == rules_.end() || presences_->rules[rule->second].input >= 0) return step;
    const int nothing = steps_.add({Math::Constant, {}, -0.0});  // Adding it changes no bit.
    return steps_.add({Math::Where, {step_for_rule(rule->second), step, nothing}});
  }

  // One that is 1 if the rule holds, and otherwise 0.
  int step_for_rule(int index) {
    if (const auto known = rule_steps_.find(index); known != rule_steps_.end())
      return known->second;
    const Presences::Rule& rule = presences_->rules[index];
    if (rule.input >= 0) {
      region_.inputs.push_back({Element::F64, Shape(shape_.size()), true});
      inputs_.push_back({.node = inputs_[rule.input].node, .is_presence = true});
      return rule_steps_[index] = steps_.add({Math::Load, {static_cast<int>(inputs_.size()) - 1}});
    }
    int step = step_for_rule(rule.operands[0]);
    for (const int operand : std::span(rule.operands).subspan(1)) {
      const int other = step_for_rule(operand);
      if (other != step)
        step = steps_.add(
            {Math::Where, {step, rule.needs_all ? other : step, rule.needs_all ? step : other}});
    }
    return rule_steps_[index] = step;
  }

  // Of a number, or of every element of a filled tensor.
  std::optional<double> known_value(Node* node) const {
    const Node* base = locations_.of(node).base;
    const bool is_filled = base->calls("full") && !base->type.maybe_zero();
    const Value* value = (is_filled ? base->operand(1) : node)->type.constant();
    const auto number = value ? value->number() : std::nullopt;
    if (!number || !is_filled) return number;
    const DType dtype = base->type.tensor()->dtype;
    if (dtype == DType::Bool) return *number != 0;
    if (is_half(dtype)) return std::nullopt;
    return dtype == DType::Float ? static_cast<float>(*number) : *number;
  }

  const Locations& locations_;
  Device device_;
  Shape shape_;
  kernels::SymbolicRegion region_;
  Steps steps_;
  std::vector<KernelCall::Input> inputs_;
  std::vector<KernelCall::Output> outputs_;
  std::unordered_map<const Node*, int> values_;
  std::optional<Presences> presences_;
  std::unordered_map<const Node*, int> rules_;  // Of the values that may be absent.
  std::unordered_map<int, int> rule_steps_;
};

// For large values, running the calls one by one costs little, and skips what is absent.
bool tracks_presence(NodeSpan members, const Locations& locations) {
  bool reads_any = false;
  for (const Node* call : members) {
    if (has_symbols(call) || !call->type.tensor()->device.is_cpu()) return false;
    for (Node* operand : call->operands()) {
      const Node* base = locations.stored(operand).base;
      if (!base->type.maybe_zero() || std::ranges::count(members, base) > 0) continue;
      if (!is_addressable(base->type) || !base->type.tensor()->is_static() || base->calls("full") ||
          !base->type.tensor()->device.is_cpu() ||
          Layout(*base->type.tensor()).bytes > kMaxBlockBytes) {
        return false;
      }
      reads_any = true;
    }
  }
  return reads_any;
}

}  // namespace

std::optional<Space> region_space(const Node* call) {
  const Formula* formula = call->primitive() ? find_formula(*call->primitive()) : nullptr;
  if (!formula || !is_readable(call->type) || !call->type.tensor()) return std::nullopt;
  const TensorType& result = *call->type.tensor();
  const std::vector<Type> operands = types_of(call->operands());
  if (!result.is_dense() || !std::ranges::all_of(operands, is_readable)) return std::nullopt;

  const bool gives_bool = result.dtype == DType::Bool;
  const std::optional<DType> dtype = gives_bool ? promoted_dtype(operands) : result.dtype;
  Space space{result.sizes, dtype ? element_of(*dtype) : std::nullopt, true, result.device};
  if (gives_bool && !formula->gives_bool) return std::nullopt;
  if (formula->reads_count && !result.numel().constant()) return std::nullopt;
  if (call->calls(Family::Fill) && !has_valid_sizes(*call->primitive(), operands)) return {};
  // Eager rounds each half that it computes, and a region rounds only what it stores. So the one
  // call that may give a half is a cast, and it ends its region.
  if (dtype && is_half(*dtype)) {
    if (!call->calls("_to_copy")) return std::nullopt;
    space.compute = Element::F32;
    space.is_elementwise = false;
  }

  if (is_sum(call) || is_reshape(call)) {
    if (!is_decided(call, operands)) return std::nullopt;
    space.shape = operands[0].tensor()->sizes;
    space.is_elementwise = false;
  }
  if (!space.device.is_cpu() && product_of(space.shape).is_unknown()) return std::nullopt;
  // A result that was only declared may not fit the operands, and then ATen must raise.
  for (const Type& operand : operands) {
    const TensorType* tensor = operand.tensor();
    if (!tensor) continue;
    if (!surely_broadcasts(tensor->sizes, space.shape)) return std::nullopt;
    const bool is_host_number = tensor->device.is_cpu() && tensor->rank() == 0;
    if (tensor->device != space.device && !is_host_number) return std::nullopt;
  }
  return space;
}

KernelCall region_call(NodeSpan members, const Nodes& outputs, Element compute,
                       const Locations& locations) {
  RegionBuilder builder(region_space(members[0]).value(), compute, locations,
                        tracks_presence(members, locations));
  for (const Node* call : members) builder.add(call);
  for (const Node* call : outputs) builder.store(call);
  return builder.finish();
}

}  // namespace anf::vm
